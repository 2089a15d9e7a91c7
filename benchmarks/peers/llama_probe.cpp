// Prints what llama-bench cannot. Alone: the features of llama.cpp's CPU library. With MODEL.gguf ID...: the next logits.
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int argc, char** argv) {
    llama_backend_init();
    if (argc == 1) return std::puts(llama_print_system_info()) < 0;
    llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
    llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = 1;
    llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
    std::vector<llama_token> ids;
    for (int i = 2; i < argc; i++) ids.push_back(std::atoi(argv[i]));
    if (!context || llama_decode(context, llama_batch_get_one(ids.data(), ids.size()))) return 1;
    const float* logits = llama_get_logits_ith(context, -1);
    for (int i = 0; i < llama_vocab_n_tokens(llama_model_get_vocab(model)); i++) std::printf("%g\n", logits[i]);
}
