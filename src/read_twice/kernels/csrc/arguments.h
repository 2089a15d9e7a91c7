// Reads a Python call's keyword arguments into a kernel's fields of the same names.
// After a failure it leaves Python's error set and reads nothing more.
#pragma once

#include <Python.h>

#include <cctype>

#include "decoder.h"

// READ(dictionary, p.x, p.width) wants exactly the keys "x" and "width".
#define READ(dictionary, ...) Arguments::by_name(dictionary, #__VA_ARGS__, __VA_ARGS__)

namespace {

struct Arguments {
    template <typename... Fields>
    static bool by_name(PyObject* given, const char* names, Fields&... fields) {
        if (given == Py_None) return ((fields = {}), ...), true;
        if (!given || !PyDict_Check(given)) return refuse("its arguments without names");
        const auto one = [&](auto& field) {
            const std::string name = next_name(names);
            PyObject* item = PyDict_GetItemString(given, name.c_str());
            return item ? read(item, field) : refuse(("no " + name).c_str());
        };
        return (one(fields) && ...) && (PyDict_Size(given) == sizeof...(fields) || refuse("an unknown argument"));
    }

    // For the few small structures that are tuples in Python. None is all zeros.
    template <typename... Fields>
    static bool in_order(PyObject* given, Fields&... fields) {
        if (given == Py_None) return ((fields = {}), ...), true;
        if (!PyTuple_Check(given) || PyTuple_Size(given) != sizeof...(fields)) return refuse("a tuple of another length");
        Py_ssize_t next = 0;
        return (read(PyTuple_GetItem(given, next++), fields) && ...);
    }

  private:
    static bool refuse(const char* what) { return PyErr_Format(PyExc_TypeError, "a native kernel got %s", what), false; }

    // From "p.x, p.width" it takes "x". Python keeps the word "in" for itself.
    static std::string next_name(const char*& names) {
        const char* start = names = std::strchr(names, '.') + 1;
        while (std::isalnum(*names) || *names == '_') names++;
        const std::string name(start, names);
        return name == "in" ? "in_" : name;
    }

    static bool read(PyObject* item, Index& field) { return (field = PyLong_AsLongLong(item)) != -1 || !PyErr_Occurred(); }
    static bool read(PyObject* item, bool& field) {
        const int truth = PyObject_IsTrue(item);
        field = truth > 0;
        return truth >= 0;
    }
    static bool read(PyObject* item, double& field) { return (field = PyFloat_AsDouble(item)) != -1 || !PyErr_Occurred(); }

    template <typename T>
    static bool read(PyObject* item, T*& field) {
        return (field = static_cast<T*>(PyLong_AsVoidPtr(item))) || !PyErr_Occurred();
    }

    static bool read(PyObject* item, Decoder*& field) {
        return (field = static_cast<Decoder*>(PyCapsule_GetPointer(item, "decoder")));
    }

    static bool read(PyObject* o, Tokens& t) { return in_order(o, t.data, t.batch_stride, t.token_stride, t.head_stride); }
    static bool read(PyObject* o, Weights& w) { return in_order(o, w.data, w.kind); }
    static bool read(PyObject* o, Dense& d) { return in_order(o, d.weight, d.bias, d.inputs, d.outputs); }
    static bool read(PyObject* o, Rotation& r) { return in_order(o, r.cos, r.sin); }
    static bool read(PyObject* o, PerHead& p) { return READ(o, p.weight, p.bias); }
    static bool read(PyObject* o, LinearStates& s) { return READ(o, s.sums, s.norms, s.new_sums, s.new_norms); }
    static bool read(PyObject* o, Multipliers& m) { return in_order(o, m.input, m.output); }
    static bool read(PyObject* o, Mlp& m) { return READ(o, m.gate, m.up, m.down, m.gate_multiplier, m.output_multiplier); }
    static bool read(PyObject* o, Block& b) { return READ(o, b.norm, b.mlp_norm, b.mlp, b.width, b.eps, b.mixer_multiplier); }
    static bool read(PyObject* o, Branch& b) {
        return READ(o, b.strength, b.gates, b.queries, b.keys, b.values, b.evidence, b.readout, b.dim, b.covered,
                    b.sharpness, b.max_gain, b.gate_offset);
    }
    static bool read(PyObject* o, ConvMixer& m) { return READ(o, m.in, m.out, m.taps, m.kernel, m.tail, m.new_tail); }
    static bool read(PyObject* o, LinearMixer& m) {
        return READ(o, m.q, m.k, m.v, m.decay, m.out, m.log_decay, m.heads, m.state);
    }
    static bool read(PyObject* o, AttentionMixer& m) {
        return READ(o, m.q, m.k, m.v, m.out, m.q_norm, m.k_norm, m.branch, m.width, m.turned, m.memory, m.sinks, m.eps,
                    m.keys, m.values, m.sink_keys, m.sink_values, m.rotation, m.sink_rotation, m.positions, m.lengths,
                    m.keyed, m.plain, m.is_bf16, m.is_full, m.query_multiplier);
    }
    static bool read(PyObject* o, GatedCore& c) {
        return READ(o, c.out, c.conv_weight, c.conv_bias, c.a_log, c.dt_bias, c.norm, c.heads, c.head_dim, c.groups, c.size,
                    c.kernel, c.eps, c.min_step, c.max_step, c.tail, c.state, c.new_tail, c.new_state);
    }
    static bool read(PyObject* o, SsmMixer& m) { return READ(o, m.core, m.in, m.skip, m.multipliers, m.norms_first); }
    static bool read(PyObject* o, DeltaMixer& m) { return READ(o, m.core, m.qkv, m.z, m.b, m.a, m.unit_scales, m.unit_eps); }
    static bool read(PyObject* o, ParallelMixer& m) { return READ(o, m.recurrent, m.attention, m.of_recurrent, m.of_attention); }
    static bool read(PyObject*, NoMixer&) { return true; }

    static bool read(PyObject* list, std::vector<AnyLayer>& layers) {
        for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
            const char* kernel;
            PyObject* fields;
            if (!PyArg_ParseTuple(PyList_GetItem(list, i), "sO", &kernel, &fields)) return false;
            const auto add = [&](auto layer) { return read_layer(fields, layer) && (layers.emplace_back(layer), true); };
            const std::string name = kernel;
            const bool ok = name == "conv_layer"        ? add(Layer<ConvMixer>{})
                            : name == "linear_layer"    ? add(Layer<LinearMixer>{})
                            : name == "attention_layer" ? add(Layer<AttentionMixer>{})
                            : name == "ssm_layer"       ? add(Layer<SsmMixer>{})
                            : name == "delta_layer"     ? add(Layer<DeltaMixer>{})
                            : name == "parallel_layer"  ? add(Layer<ParallelMixer>{})
                            : name == "mlp_layer"       ? add(Layer<NoMixer>{})
                                                        : refuse("an unknown layer");
            if (!ok) return false;
        }
        return !PyErr_Occurred();
    }

  public:
    template <typename Mixer>
    static bool read_layer(PyObject* o, Layer<Mixer>& p) {
        return READ(o, p.block, p.mixer, p.hidden, p.out, p.batch, p.length, p.threads);
    }
};

}  // namespace
