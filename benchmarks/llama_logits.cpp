// Prints llama.cpp's logits after the given token ids, which llama-bench cannot: llama_logits MODEL.gguf ID...
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int argc, char** argv) {
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
    llama_context* context = model ? llama_init_from_model(model, llama_context_default_params()) : nullptr;
    std::vector<llama_token> ids;
    for (int i = 2; i < argc; i++) ids.push_back(std::atoi(argv[i]));
    if (!context || llama_decode(context, llama_batch_get_one(ids.data(), ids.size()))) return 1;
    const float* logits = llama_get_logits_ith(context, -1);
    for (int i = 0; i < llama_vocab_n_tokens(llama_model_get_vocab(model)); i++) std::printf("%g\n", logits[i]);
}
