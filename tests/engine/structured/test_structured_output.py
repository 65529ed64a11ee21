"""Trained weights under 50 schemas, with and without overlapped steps."""

import json

import jsonschema
import pytest

from vl_engine import LLM, SamplingParams, StructuredOutputsParams


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD, FLAG, DIGIT = (
    {"type": "string", "maxLength": 8},
    {"type": "boolean"},
    {"type": "integer", "minimum": 0, "maximum": 9},
)
VALUES = [
    WORD,
    FLAG,
    {"type": "null"},
    {"type": "string"},
    {"type": "integer"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "integer", "minimum": -50, "maximum": -10, "multipleOf": 7},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["红色", "grün", 'say "hi"']},
    {"enum": [1, None, "one", [1]]},
    {"const": {"a": [True]}},
    {"type": ["boolean", "null"]},
    {"anyOf": [DIGIT, WORD]},
    {"oneOf": [record(cat=FLAG), record(dog=DIGIT)]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 7}]},
    array(DIGIT, 4, 4),
    array(array(FLAG, 1, 2), 1, 2),
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    record(required=["b"], a=WORD, b=DIGIT),
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 1},
    {"$ref": "#/$defs/point"},
    {"$ref": "#/$defs/tree"},
]
DEFINITIONS = {
    "point": record(x=DIGIT, y=DIGIT),
    "tree": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]}),
}
SCHEMAS = [schema | {"$defs": DEFINITIONS} for value in VALUES for schema in (value, record(answer=value))]


@pytest.mark.parametrize("overlapped", [False, True])
def test_every_finished_answer_validates(smollm_checkpoint, overlapped):
    # Without the penalty, so small a model writes digits, tabs or nested objects until its tokens run out.
    options = {"temperature": 0.7, "frequency_penalty": 2, "max_tokens": 48}
    params = [
        SamplingParams(**options, seed=seed, structured_outputs=StructuredOutputsParams(json=schema))
        for seed, schema in enumerate(SCHEMAS)
    ]
    messages = [{"role": "user", "content": "Answer very briefly, in JSON: what is the capital of France?"}]
    with LLM(str(smollm_checkpoint), max_model_len=128, async_scheduling=overlapped) as llm:
        results = llm.chat([messages] * len(SCHEMAS), params)
    answers = zip(SCHEMAS, (result.outputs[0] for result in results), strict=True)
    finished = [(schema, output.text) for schema, output in answers if output.finish_reason == "stop"]
    assert len(SCHEMAS) == 50 and len(finished) >= 45
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
