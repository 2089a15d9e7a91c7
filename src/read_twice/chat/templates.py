"""The chat templates that a run can be given in place of the tokenizer's own."""

from pathlib import Path

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require

MAX_TEMPLATE = 2**20  # bytes

PLAIN = r"""
{{- bos_token if bos_token and bos_token != eos_token else "" -}}
{%- for message in messages -%}
  {{- message.role | title ~ (" (" ~ message.name ~ ")" if message.name else "") ~ ":\n" -}}
  {{- message.content ~ (eos_token if message.role == "assistant" else "") ~ "\n\n" -}}
{%- endfor -%}
{{- "Assistant:\n" if add_generation_prompt else "" -}}
""".strip()

# Goes before another template, and hands it plain messages. It is saved with the tokenizer, so that prompts for
# generation are written as those for training were.
TOOLS_AS_TEXT = r"""
{#- Writes tools, calls, results and the last reply's reasoning into the messages' text. -#}
{%- set folded = namespace(tools=tools, messages=[], text="", after_result=false) -%}
{%- for turn in messages -%}
  {%- set folded.text = turn.content or "" -%}
  {%- for call in turn.tool_calls or [] -%}
    {%- set called = call.function or call -%}
    {%- set given = called.arguments if called.arguments is string else (called.arguments or {}) | tojson -%}
    {%- set written = '<tool_call>{"name": ' ~ called.name | tojson ~ ', "arguments": ' ~ given ~ '}</tool_call>' -%}
    {%- set folded.text = folded.text ~ ("\n" if folded.text else "") ~ written -%}
  {%- endfor -%}
  {%- if turn.reasoning_content and loop.last and not add_generation_prompt -%}
    {%- set folded.text = "<think>" ~ turn.reasoning_content ~ "</think>\n" ~ folded.text -%}
  {%- endif -%}
  {%- if turn.role == "tool" -%}
    {%- set folded.text = "<tool_response>" ~ folded.text ~ "</tool_response>" -%}
    {%- if folded.after_result -%}
      {%- set folded.text = folded.messages[-1].content ~ "\n" ~ folded.text -%}
      {%- set folded.messages = folded.messages[:-1] -%}
    {%- endif -%}
  {%- endif -%}
  {%- if loop.first and folded.tools -%}
    {%- set listed = "<tools>\n" ~ folded.tools | map("tojson") | join("\n") ~ "\n</tools>\n" -%}
    {%- set form = 'Call a tool as <tool_call>{"name": ..., "arguments": {...}}</tool_call>.' -%}
    {%- set folded.text = listed ~ form ~ ("\n\n" if folded.text else "") ~ folded.text -%}
  {%- endif -%}
  {%- set plain = {"role": "user" if turn.role == "tool" else turn.role, "content": folded.text} -%}
  {%- set plain = dict(plain, name=turn.name) if turn.name and turn.role != "tool" else plain -%}
  {%- set folded.messages = folded.messages + [plain] -%}
  {%- set folded.after_result = turn.role == "tool" -%}
{%- endfor -%}
{%- set messages = folded.messages -%}
{%- set tools = none -%}
""".strip()


def set_chat_template(tokenizer: PreTrainedTokenizerBase, choice: str) -> None:
    """`choice` is "with-tools", "plain", or a Jinja file. Both of ours show every tool, call and result."""
    if choice == "with-tools" and tokenizer.chat_template:
        template = TOOLS_AS_TEXT + tokenizer.get_chat_template().removeprefix(TOOLS_AS_TEXT)
    elif choice in ("with-tools", "plain"):
        require(tokenizer.eos_token, "The tokenizer has no `eos_token` to end an answer with; add one.")
        template = TOOLS_AS_TEXT + PLAIN
    else:
        path = Path(choice)
        require(path.is_file(), f"The chat template must be with-tools, plain or a Jinja file, and {choice} is none.")
        require(path.stat().st_size <= MAX_TEMPLATE, f"{choice} is over {MAX_TEMPLATE >> 20} MiB; give a Jinja file.")
        try:
            template = path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise ValueError(f"{choice} is not UTF-8 ({error}). Save the template as UTF-8.") from None
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"The chat template {choice} cannot write a user's message ({error}). Mend it.") from None
    tokenizer.chat_template = template
