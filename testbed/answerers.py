"""A stand-in for the model of `vl-serve batch`, so that the job around it can be checked and measured alone."""

from unittest import mock

from vl_serve.batch.answerer import Answerer
from vl_serve.batch.runner import answer_with


def chat_completion(text, finish_reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


def stand_in_model(respond):
    """Within this context, `respond(body, settings)` gives the response to each of a job's requests, or raises."""

    def answer(args, model, question, tasks, write):
        settings = model.settings.engine

        async def post(url, body):
            return respond(body, settings)

        answer_with(Answerer(post, settings.seed), settings, tasks, write)

    return mock.patch("vl_serve.cli.batch._answer", answer)
