"""Fine-tune any causal model on conversations, on prompts with their completions, or on questions about texts."""

import argparse
from collections.abc import Sequence

from read_twice.cli.options import add_selection_arguments, add_trust_argument, positive
from read_twice.cli.training import add_training_arguments, training_job
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.documents.answers import longest_prompt
from read_twice.documents.training_prompts import question_prompts
from read_twice.support.checks import require
from read_twice.text.questions import Question
from read_twice.text.templates import set_chat_template
from read_twice.training.answers import Reading
from read_twice.training.fine_tuning import conversation_examples, fine_tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub id")
    add_training_arguments(parser)
    add_trust_argument(parser)
    parser.add_argument("--tokenizer", help="a folder or hub id, if the model has no tokenizer of its own")
    parser.add_argument("--max-length", type=positive, default=4096, help="longer ones are left out (default: 4096)")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train a LoRA adapter on every projection")
    parser.add_argument("--train-gates", action="store_true", help="train the gates beside the adapter")
    parser.add_argument("--left-pad", action="store_true", help="JRT: pad short prompts as the official models do")
    parser.add_argument(
        "--chat-template",
        metavar="CHOICE",
        help="with-tools (the tokenizer's own, taught to show tools and calls), plain (a simple one), or a Jinja file",
    )
    parser.add_argument("--skip-bad-records", action="store_true", help="count them instead of stopping at the first")
    parser.add_argument("--keep-lost", action="store_true", help="also train on answers that selection did not keep")
    questions = parser.add_argument_group("for records of context, question and answers")
    questions.add_argument("--repeats", type=positive, help="times the context and question are read (default: 1)")
    questions.add_argument("--joined", action="store_true", help="select each prompt from all the contexts together")
    add_selection_arguments(questions)


def run(args: argparse.Namespace) -> None:
    job = training_job(args, **{"learning_rate": 2e-4} if args.lora else {})
    model = load_model(
        args.model, keep_adapter=bool(args.lora), dtype="float32", trust_remote_code=args.trust_remote_code
    )
    tokenizer = load_tokenizer(args.model, model.config, args.tokenizer)
    if args.chat_template is not None:
        set_chat_template(tokenizer, args.chat_template)

    def prompts(questions: Sequence[Question]) -> list[tuple[list[int], list[str]]]:
        require(
            questions or not (args.repeats or args.joined or args.slots),
            "--repeats, --joined and --slots are for records of context, question and answers, and the data has none.",
        )
        return question_prompts(model, tokenizer, args.repeats or 1, args.joined, questions, args.slots, args.embedder)

    make_examples = conversation_examples(
        model,
        tokenizer,
        job,
        max_length=min(args.max_length, longest_prompt(model) or args.max_length),
        has_adapter=bool(args.lora),
        skip_bad_records=args.skip_bad_records,
        reading=Reading(prompts, args.keep_lost),
    )
    fine_tune(
        model, tokenizer, job, make_examples, lora_rank=args.lora, train_gates=args.train_gates, left_pad=args.left_pad
    )
