from vl_engine.protocol.request import Choice, Grid, Media, Prompt, Request, Span
from vl_engine.sampling_params import SamplingParams
from vl_serve.fleet.replica.cost import RequestProfile


def test_a_video_in_several_spans_is_encoded_once_and_needed_until_its_last_span_ends():
    video = Media(b"v" * 32, "video", Grid(2, 4, 4), (56, 56), None)
    image = Media(b"i" * 32, "image", Grid(1, 4, 4), (56, 56), None, patch_weight=1.5)
    spans = (Span(1, video, range(4)), Span(8, video, range(4, 8)), Span(14, image))
    profile = RequestProfile.of(Request("r", Prompt([1] * 20, spans), SamplingParams(), (Choice(0, 0),)))
    assert [(media.patches, media.end) for media in profile.media] == [(32, 12), (24, 18)]
