"""The kinds of text, each of which has its own structure, and the names of files that stand for them."""

import re
from pathlib import PurePath

PLAIN_KIND = "text"
MARKDOWN_KIND = "markdown"
TABLE_KIND = "table"
CODE_KIND = "code"
CONFIG_KIND = "config"  # code with [sections]
JSON_KIND = "json"
LOG_KIND = "log"  # a record a line
KINDS = {
    suffix: kind
    for kind, suffixes in {
        PLAIN_KIND: ".txt .text .rst .adoc .org .tex .pdf",
        MARKDOWN_KIND: ".md .markdown .docx .xlsx .xlsm .pptx .epub .html .htm .xhtml .ipynb .eml .mbox .mht .mhtml",
        TABLE_KIND: ".csv .tsv",
        LOG_KIND: ".log .jsonl .ndjson",
        JSON_KIND: ".json .jsonc .geojson",
        CONFIG_KIND: ".toml .ini .cfg .conf .cnf .service .desktop",
        CODE_KIND: ".py .pyi .js .jsx .mjs .ts .tsx .vue .java .kt .scala .c .h .cc .cpp .hpp .cs .go .rs .rb .php "
        ".swift .lua .r .jl .pl .sh .bash .ps1 .bat .sql .css .xml .plist .yaml .yml .properties .env .tf .proto "
        ".gradle .cmake .mk .ics .vcf",
    }.items()
    for suffix in suffixes.split()
}
ROTATED_LOG = re.compile(r".*\.log[.-][\d.-]+|syslog(\.\d+)?")
CODE_NAME = re.compile(r"(docker|container|make|gem|proc|just|jenkins|vagrant|caddy)file(\..*)?|crontab")


def suffix_of(name: str) -> str:
    return PurePath(name).suffix.lower()


def is_prose(name: str, kind: str) -> bool:
    """As against data or code, which a notebook or a workbook is too."""
    return kind in (PLAIN_KIND, MARKDOWN_KIND) and suffix_of(name) not in (".ipynb", ".xlsx", ".xlsm")


def kind_of(name: str) -> str:
    """A file of any other name is plain text."""
    bare = PurePath(name).name.lower()
    by_name = LOG_KIND if ROTATED_LOG.fullmatch(bare) else CODE_KIND if CODE_NAME.fullmatch(bare) else PLAIN_KIND
    return KINDS.get(suffix_of(name), by_name)
