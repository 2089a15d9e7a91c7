// Times ik_llama.cpp, whose wheel has no benchmark program: MODEL.gguf THREADS PROMPT STEPS.
// The prompt is the ids from 0 up. It prints the seconds of the prompt and of the steps, and then the prompt's logits.
#include <llama.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

static double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

int main(int, char** argv) {
    const int threads = std::atoi(argv[2]), prompt = std::atoi(argv[3]), steps = std::atoi(argv[4]);
    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.repack_tensors = true;  // its fastest layout on a CPU, which its programs call -rtr
    loading.use_mmap = false;
    llama_model* model = llama_model_load_from_file(argv[1], loading);
    llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = threads;
    settings.n_ctx = settings.n_batch = prompt + 256;
    settings.flash_attn = true;
    llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
    std::vector<llama_token> ids(prompt);
    std::iota(ids.begin(), ids.end(), 0);
    const auto read = [&](int count, int first) { return !llama_decode(context, llama_batch_get_one(ids.data(), count, first, 0)); };
    if (!context || !read(16, 0)) return 1;  // a warm-up
    llama_kv_cache_clear(context);

    const double start = now();
    if (!read(prompt, 0)) return 1;
    const double prefilled = now();
    const float* found = llama_get_logits_ith(context, -1);
    const std::vector<float> logits(found, found + 1000);
    for (int step = 0; step < steps; step++)
        if (!read(1, prompt + step)) return 1;
    std::printf("\nresult %g %g", prefilled - start, now() - prefilled);
    for (const float logit : logits) std::printf(" %g", logit);
}
