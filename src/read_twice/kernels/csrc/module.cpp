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

#include "elementwise_backward.h"
#include "hybrid_step.h"
#include "jrt_layer.h"
#include "prefix_backward.h"
#include "ssd_backward.h"
#include "ssm_step.h"

namespace {

// Reads a call's arguments in order, as kernels/native_arguments.py names them. Too few or too many are an error.
// After a failure it leaves Python's error set and reads nothing more.
class Arguments {
  public:
    explicit Arguments(PyObject* tuple) : tuple_(tuple) {}

    template <typename... Fields>
    bool read(Fields&... fields) {
        if (!(read_one(fields) && ...)) return false;
        if (next_ != PyTuple_Size(tuple_)) PyErr_SetString(PyExc_TypeError, "a native kernel got too many arguments");
        return next_ == PyTuple_Size(tuple_);
    }

  private:
    bool read_one(Index& field) {
        PyObject* item = PyTuple_GetItem(tuple_, next_++);
        return item && ((field = PyLong_AsLongLong(item)) != -1 || !PyErr_Occurred());
    }

    template <typename T>
    bool read_one(T*& field) {
        PyObject* item = PyTuple_GetItem(tuple_, next_++);
        return item && ((field = static_cast<T*>(PyLong_AsVoidPtr(item))) || !PyErr_Occurred());
    }

    bool read_one(double& field) {
        PyObject* item = PyTuple_GetItem(tuple_, next_++);
        return item && ((field = PyFloat_AsDouble(item)) != -1 || !PyErr_Occurred());
    }

    // A structure is a tuple of its fields, or None for one that is all zeros.
    template <typename... Fields>
    bool nested(Fields&... fields) {
        PyObject* item = PyTuple_GetItem(tuple_, next_++);
        if (item == Py_None) ((fields = {}), ...);
        return item == Py_None || (item && Arguments(item).read(fields...));
    }

    bool read_one(Tokens& t) { return nested(t.data, t.batch_stride, t.token_stride, t.head_stride); }
    bool read_one(Weights& w) { return nested(w.data, w.kind); }
    bool read_one(Dense& d) { return nested(d.weight, d.bias, d.inputs, d.outputs); }
    bool read_one(PerHead& p) { return nested(p.weight, p.bias); }
    bool read_one(Rotation& r) { return nested(r.cos, r.sin); }
    bool read_one(LinearStates& s) { return nested(s.sums, s.norms, s.new_sums, s.new_norms); }
    bool read_one(Block& b) { return nested(b.norm, b.mlp_norm, b.gate, b.up, b.down, b.width, b.eps); }
    bool read_one(Branch& b) {
        return nested(b.strength, b.gates, b.queries, b.keys, b.values, b.evidence, b.readout, b.dim, b.covered,
                      b.sharpness, b.max_gain, b.gate_offset);
    }

    // A mixer is two tuples: what is the same in every call, and what is not.
    bool read_one(ConvMixer& m) { return nested(m.in, m.out, m.taps, m.kernel) && nested(m.tail, m.new_tail); }
    bool read_one(LinearMixer& m) {
        return nested(m.q, m.k, m.v, m.decay, m.out, m.log_decay, m.heads) && read_one(m.state);
    }
    bool read_one(WindowMixer& m) {
        return nested(m.q, m.k, m.v, m.out, m.q_norm, m.k_norm, m.branch, m.width, m.turned, m.memory, m.sinks, m.eps) &&
               nested(m.keys, m.values, m.sink_keys, m.sink_values, m.rotation, m.sink_rotation, m.positions, m.lengths,
                      m.noted_q, m.noted_k, m.keyed, m.plain);
    }

    PyObject* tuple_;
    Py_ssize_t next_ = 0;
};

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
PyObject* prefix_attention(PyObject*, PyObject* args) {
    PrefixBackward p;
    const bool ok = Arguments(args).read(p.q, p.k, p.v, p.out, p.d_q, p.d_k, p.d_v, p.sums, p.norms, p.new_sums,
                                         p.new_norms, p.d_sums, p.d_norms, p.log_decay, p.spans, p.sequences, p.length,
                                         p.heads, p.dim, p.width, p.threads);
    return !ok ? nullptr : p.d_k.data ? launch(p) : launch<PrefixAttention>(p);
}

PyObject* ssd_scan(PyObject*, PyObject* args) {
    SsdScan p;
    const bool ok = Arguments(args).read(p.x, p.dt, p.b, p.c, p.out, p.rate, p.skip, p.state, p.new_state, p.spans,
                                         p.sequences, p.length, p.heads, p.groups, p.size, p.width, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* ssd_backward(PyObject*, PyObject* args) {
    SsdBackward p;
    const bool ok = Arguments(args).read(p.x, p.dt, p.b, p.c, p.d_out, p.d_x, p.d_scalars, p.d_b, p.d_c, p.rate, p.skip,
                                         p.state, p.d_final, p.d_state, p.spans, p.sequences, p.length, p.heads,
                                         p.groups, p.size, p.width, p.blocks, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* linear(PyObject*, PyObject* args) {
    OneProjection p;
    const bool ok = Arguments(args).read(p.x, p.dense, p.out, p.rows, p.threads);
    return ok ? launch(p) : nullptr;
}

// Given places for the gradients, these two run backward.
PyObject* norm(PyObject*, PyObject* args) {
    NormBackward p;
    const bool ok = Arguments(args).read(p.x, p.gate, p.weight, p.out, p.batch, p.length, p.width, p.groups, p.threads,
                                         p.eps, p.d_x, p.d_gate, p.d_weight);
    return !ok ? nullptr : p.d_x ? launch(p) : launch<Norm>(p);
}

PyObject* conv(PyObject*, PyObject* args) {
    ConvBackward p;
    const bool ok = Arguments(args).read(p.x, p.tail, p.weight, p.bias, p.positions, p.out, p.batch, p.length,
                                         p.channels, p.kernel, p.threads, p.d_joined, p.d_taps);
    return !ok ? nullptr : p.d_joined ? launch(p) : launch<Conv>(p);
}

PyObject* ssm_step(PyObject*, PyObject* args) {
    SsmStep p;
    const bool ok = Arguments(args).read(
        p.in, p.out_projection, p.norm, p.conv_weight, p.conv_bias, p.a_log, p.dt_bias, p.skip, p.gated_norm, p.heads,
        p.head_dim, p.groups, p.size, p.kernel, p.eps, p.gated_eps, p.min_step, p.max_step, p.hidden, p.tail, p.state,
        p.out, p.new_tail, p.new_state, p.batch, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* mixer_step(PyObject*, PyObject* args) {
    MixerStep p;
    const bool ok = Arguments(args).read(
        p.in, p.out_projection, p.conv_weight, p.conv_bias, p.a_log, p.dt_bias, p.skip, p.multipliers, p.norm, p.heads,
        p.head_dim, p.groups, p.size, p.kernel, p.norm_groups, p.norms_before_gate, p.input_multiplier, p.eps,
        p.min_step, p.max_step, p.hidden, p.out, p.inputs, p.state, p.batch, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* gated_mlp(PyObject*, PyObject* args) {
    GatedMlp p;
    const bool ok = Arguments(args).read(p.gate, p.up, p.down, p.gate_multiplier, p.down_multiplier, p.x, p.out, p.rows,
                                         p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* attention_inputs(PyObject*, PyObject* args) {
    AttentionInputs p;
    const bool ok = Arguments(args).read(p.q, p.k, p.v, p.cos, p.sin, p.turned, p.table_stride, p.head_dim,
                                         p.key_multiplier, p.x, p.queries, p.keys, p.values, p.batch, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* attention_step(PyObject*, PyObject* args) {
    AttentionStep p;
    const bool ok = Arguments(args).read(p.out_projection, p.keys, p.values, p.visible, p.groups, p.length, p.head_dim,
                                         p.scaling, p.queries, p.out, p.batch, p.threads);
    return ok ? launch(p) : nullptr;
}

PyObject* window_attention(PyObject*, PyObject* args) {
    WindowAttention p;
    const bool ok = Arguments(args).read(p.q, p.keys, p.values, p.sink_q, p.sink_keys, p.sink_values, p.out,
                                         p.sink_shares, p.positions, p.documents, p.batch, p.length, p.heads, p.groups,
                                         p.width, p.memory, p.sinks, p.threads);
    return ok ? launch(p) : nullptr;
}

template <typename Mixer>
PyObject* jrt_layer(PyObject*, PyObject* args) {
    JrtLayer<Mixer> p;
    return Arguments(args).read(p.block, p.mixer, p.hidden, p.out, p.batch, p.length, p.threads) ? launch(p) : nullptr;
}

PyObject* team_size(PyObject*, PyObject* args) {
    Index threads;
    return Arguments(args).read(threads) ? PyLong_FromLongLong(crowding.team_size(threads)) : nullptr;
}

// Touching a large, fresh output costs a fault every 4 KiB unless the kernel is asked for huge pages.
PyObject* prefer_huge_pages(PyObject*, PyObject* args) {
    Index start, bytes;
    if (!Arguments(args).read(start, bytes)) return nullptr;
#if defined(MADV_HUGEPAGE)
    const Index page = 1 << 21, first = (start + page - 1) / page * page, last = (start + bytes) / page * page;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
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

PyMethodDef methods[] = {
    {"prefix_attention", prefix_attention, METH_VARARGS, nullptr},
    {"ssd_scan", ssd_scan, METH_VARARGS, nullptr},
    {"ssd_backward", ssd_backward, METH_VARARGS, nullptr},
    {"linear", linear, METH_VARARGS, nullptr},
    {"norm", norm, METH_VARARGS, nullptr},
    {"conv", conv, METH_VARARGS, nullptr},
    {"ssm_step", ssm_step, METH_VARARGS, nullptr},
    {"mixer_step", mixer_step, METH_VARARGS, nullptr},
    {"gated_mlp", gated_mlp, METH_VARARGS, nullptr},
    {"attention_inputs", attention_inputs, METH_VARARGS, nullptr},
    {"attention_step", attention_step, METH_VARARGS, nullptr},
    {"window_attention", window_attention, METH_VARARGS, nullptr},
    {"conv_layer", jrt_layer<ConvMixer>, METH_VARARGS, nullptr},
    {"linear_layer", jrt_layer<LinearMixer>, METH_VARARGS, nullptr},
    {"window_layer", jrt_layer<WindowMixer>, METH_VARARGS, nullptr},
    {"team_size", team_size, METH_VARARGS, "How many of these threads are worth using now."},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, nullptr},
    {"has_bfloat16", has_bfloat16, METH_NOARGS, "Whether this processor multiplies bfloat16 itself."},
    {"is_amd", is_amd, METH_NOARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The wider builds that this processor runs, widest first."},
    {"is_multithreaded", is_multithreaded, METH_NOARGS, "Whether this build has OpenMP."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "cpu_kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModuleDef_Init(&module); }
