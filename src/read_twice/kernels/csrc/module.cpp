// The Python face of the CPU kernels. It uses no torch headers, so one build serves every torch release.
// Arguments are raw addresses and sizes: the callers in each operator's native.py check them first.
#include <Python.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/mman.h>
#endif

#include "arguments.h"
#include "elementwise_backward.h"
#include "prefix_backward.h"
#include "sampler.h"
#include "ssd_backward.h"

namespace {

template <typename Kernel>
PyObject* launch(const Kernel& kernel) {
    PyThreadState* thread = PyEval_SaveThread();
    bool ok = false;
    try {
        ok = kernel.run();
    } catch (const std::bad_alloc&) {
    }
    PyEval_RestoreThread(thread);
    return ok ? Py_BuildValue("") : PyErr_NoMemory();
}

// Given places for the gradients, it runs backward.
PyObject* prefix_attention(PyObject*, PyObject*, PyObject* named) {
    PrefixBackward p;
    const bool ok = READ(named, p.q, p.k, p.v, p.out, p.d_q, p.d_k, p.d_v, p.sums, p.norms, p.new_sums, p.new_norms,
                         p.d_sums, p.d_norms, p.log_decay, p.spans, p.sequences, p.length, p.heads, p.dim, p.width,
                         p.threads);
    return !ok ? nullptr : p.d_k.data ? launch(p) : launch<PrefixAttention>(p);
}

PyObject* ssd_scan(PyObject*, PyObject*, PyObject* named) {
    SsdScan p;
    const bool ok = READ(named, p.x, p.dt, p.b, p.c, p.out, p.rate, p.skip, p.state, p.new_state, p.spans, p.sequences,
                         p.length, p.heads, p.groups, p.size, p.width, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* ssd_backward(PyObject*, PyObject*, PyObject* named) {
    SsdBackward p;
    const bool ok = READ(named, p.x, p.dt, p.b, p.c, p.d_out, p.d_x, p.d_scalars, p.d_b, p.d_c, p.rate, p.skip, p.state,
                         p.d_final, p.d_state, p.spans, p.sequences, p.length, p.heads, p.groups, p.size, p.width,
                         p.blocks, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* delta_rule(PyObject*, PyObject*, PyObject* named) {
    DeltaRule p;
    const bool ok = READ(named, p.q, p.k, p.v, p.log_decay, p.beta, p.out, p.state, p.new_state, p.spans, p.sequences,
                         p.length, p.heads, p.groups, p.size, p.width, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* linear(PyObject*, PyObject*, PyObject* named) {
    OneProjection p;
    const bool ok = READ(named, p.x, p.dense, p.out, p.rows, p.threads);
    return ok ? launch(p) : nullptr;
}

// Given places for the gradients, these two run backward.
PyObject* norm(PyObject*, PyObject*, PyObject* named) {
    NormBackward p;
    const bool ok = READ(named, p.x, p.gate, p.weight, p.out, p.batch, p.length, p.width, p.groups, p.threads, p.eps,
                         p.d_x, p.d_gate, p.d_weight);
    return !ok ? nullptr : p.d_x ? launch(p) : launch<Norm>(p);
}

PyObject* conv(PyObject*, PyObject*, PyObject* named) {
    ConvBackward p;
    const bool ok = READ(named, p.x, p.tail, p.weight, p.bias, p.positions, p.out, p.batch, p.length, p.channels,
                         p.kernel, p.threads, p.d_joined, p.d_taps);
    return !ok ? nullptr : p.d_joined ? launch(p) : launch<Conv>(p);
}

PyObject* window_attention(PyObject*, PyObject*, PyObject* named) {
    WindowAttention p;
    const bool ok = READ(named, p.q, p.keys, p.values, p.sink_q, p.sink_keys, p.sink_values, p.out, p.sink_shares,
                         p.positions, p.documents, p.batch, p.length, p.heads, p.groups, p.width, p.memory, p.sinks,
                         p.threads, p.is_full);
    return ok ? launch(p) : nullptr;
}

template <typename Mixer>
PyObject* layer(PyObject*, PyObject*, PyObject* named) {
    Layer<Mixer> p;
    return Arguments::read_layer(named, p) ? launch(p) : nullptr;
}

// `layers` lists each layer's kernel and its arguments. The caller keeps all that they point to.
PyObject* new_decoder(PyObject*, PyObject*, PyObject* named) {
    auto made = std::make_unique<Decoder>();
    Decoder& p = *made;
    if (!READ(named, p.embedding, p.head, p.norm, p.eps, p.embedding_multiplier, p.logit_scale, p.rates, p.pairs,
              p.rounds_residual, p.rounds_output, p.past, p.last_hidden, p.batch, p.layers))
        return nullptr;
    const auto release = [](PyObject* capsule) { delete static_cast<Decoder*>(PyCapsule_GetPointer(capsule, "decoder")); };
    return PyCapsule_New(made.release(), "decoder", release);
}

PyObject* decode(PyObject*, PyObject*, PyObject* named) {
    DecodeStep p;
    return READ(named, p.decoder, p.tokens, p.logits, p.length, p.threads) ? launch(p) : nullptr;
}

PyObject* sample(PyObject*, PyObject*, PyObject* named) {
    Sampler p;
    const bool ok = READ(named, p.scores, p.allowed, p.noise, p.size, p.top_k, p.temperature, p.top_p, p.min_p, p.token);
    return ok ? launch(p) : nullptr;
}

PyObject* team_size(PyObject*, PyObject* args) {
    Index threads;
    return Arguments::in_order(args, threads) ? PyLong_FromLongLong(crowding.team_size(threads)) : nullptr;
}

// Touching a large, fresh output costs a fault every 4 KiB unless the kernel is asked for huge pages.
PyObject* prefer_huge_pages(PyObject*, PyObject* args) {
    Index start, bytes;
    if (!Arguments::in_order(args, start, bytes)) return nullptr;
#if defined(MADV_HUGEPAGE)
    const Index page = 1 << 21, first = (start + page - 1) / page * page, last = (start + bytes) / page * page;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
    return Py_BuildValue("");
}

// Gives the whole pages of some memory back to the system. Its contents are lost, unless they are a mapped file's.
PyObject* release_pages(PyObject*, PyObject* args) {
    Index start, bytes;
    if (!Arguments::in_order(args, start, bytes)) return nullptr;
#if defined(__linux__)
    const Index page = 1 << 16, first = (start + page - 1) / page * page, last = (start + bytes) / page * page;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
#endif
    return Py_BuildValue("");
}

PyObject* has_bfloat16(PyObject*, PyObject*) {
#if defined(__x86_64__)
    unsigned a = 0, b, c, d;
    return PyBool_FromLong(__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1));  // AVX512_BF16
#else
    return PyBool_FromLong(0);
#endif
}

PyObject* is_amd(PyObject*, PyObject*) {
#if defined(__x86_64__)
    return PyBool_FromLong(__builtin_cpu_is("amd"));
#else
    return PyBool_FromLong(0);
#endif
}

PyObject* instruction_sets(PyObject*, PyObject*) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw"))
        return PyUnicode_FromString(__builtin_cpu_supports("avx512vnni") ? "vnni avx512 avx2" : "avx512 avx2");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return PyUnicode_FromString("avx2");
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) >> 20 & 1) return PyUnicode_FromString("dotprod");  // HWCAP_ASIMDDP
#endif
    return PyUnicode_FromString("");
}

PyObject* is_multithreaded(PyObject*, PyObject*) {
#if defined(_OPENMP)
    return PyBool_FromLong(1);
#else
    return PyBool_FromLong(0);
#endif
}

PyMethodDef kernel(const char* name, PyCFunctionWithKeywords function) {
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), METH_VARARGS | METH_KEYWORDS, nullptr};
}

PyMethodDef methods[] = {
    kernel("prefix_attention", prefix_attention),
    kernel("ssd_scan", ssd_scan),
    kernel("ssd_backward", ssd_backward),
    kernel("delta_rule", delta_rule),
    kernel("linear", linear),
    kernel("norm", norm),
    kernel("conv", conv),
    kernel("window_attention", window_attention),
    kernel("conv_layer", layer<ConvMixer>),
    kernel("linear_layer", layer<LinearMixer>),
    kernel("attention_layer", layer<AttentionMixer>),
    kernel("ssm_layer", layer<SsmMixer>),
    kernel("delta_layer", layer<DeltaMixer>),
    kernel("parallel_layer", layer<ParallelMixer>),
    kernel("mlp_layer", layer<NoMixer>),
    kernel("new_decoder", new_decoder),
    kernel("decode", decode),
    kernel("sample", sample),
    {"team_size", team_size, METH_VARARGS, "How many of these threads are worth using now."},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, nullptr},
    {"release_pages", release_pages, METH_VARARGS, nullptr},
    {"has_bfloat16", has_bfloat16, METH_NOARGS, "Whether this processor multiplies bfloat16 itself."},
    {"is_amd", is_amd, METH_NOARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The wider builds that this processor runs, widest first."},
    {"is_multithreaded", is_multithreaded, METH_NOARGS, "Whether this build has OpenMP."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "cpu_kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&module); }
