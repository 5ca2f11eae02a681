import io
import itertools

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageDraw, ImageFilter

import rehit


def numbering(cache, match):
    """An embedder that numbers the items that reach it, so that equal vectors mean a hit."""
    numbers = itertools.count()
    embed = cache.embedder(lambda items: [[next(numbers)] for _ in items], model="numbers", match=match)
    return lambda item: int(embed([item])[0, 0])


TEXT = (
    "Refunds of 20 pounds or more are paid to the original card within a week of the return being received."
)


def test_near_duplicate_text_hits_unless_a_number_or_negation_differs(cache):
    number = numbering(cache, "near-duplicate")
    assert (
        number(TEXT)
        == number(TEXT.upper().replace(" ", "  "))
        == number(TEXT.replace("received", "recieved"))
    )
    others = [TEXT.replace("20", "30"), TEXT.replace("are paid", "are not paid"), TEXT[:60], "?", "!"]
    assert [number(text) for text in others] == [1, 2, 3, 4, 5]


def test_an_approximate_vector_never_answers_an_exact_look_up(cache):
    number = numbering(cache, "near-duplicate")
    assert number(TEXT) == number(TEXT.lower()) == 0
    exact = cache.embedder(lambda items: [[99]] * len(items), model="numbers")
    assert exact([TEXT, TEXT.lower()]).tolist() == [[0], [99]]


def test_sketches_outlive_the_handle_and_go_with_a_purge(cache, tmp_path):
    numbering(cache, "near-duplicate")(TEXT), cache.close()
    with rehit.Cache(tmp_path / "store") as again:
        embed = again.embedder(lambda items: [[7]], model="numbers", match="near-duplicate")
        assert embed(TEXT.lower()) == [0]
        assert again.purge(model="numbers") == 1 and again.stats()["bytes"] == 0
        assert embed(TEXT.lower()) == [7]


def test_composed_sentences_match_a_mean_pooled_embedder(cache):
    table, seen = dict(zip("abcde", np.eye(5), strict=True)), []

    def pooled(texts):
        seen.extend(texts)
        return [np.mean([table[word] for word in text.replace(".", "").split()], axis=0) for text in texts]

    composed = cache.embedder(pooled, model="static", match="sentences")(["a b c. d.", "d. e e. a b c."])
    assert seen == ["a b c.", "d.", "e e."]
    assert np.allclose(composed, [np.array([1, 1, 1, 1, 0]) / 2, np.array([1, 1, 1, 1, 2]) / 8**0.5])


def scene(seed, size=(480, 360)):
    rng = np.random.default_rng(seed)
    picture = Image.fromarray(rng.integers(0, 255, (6, 8, 3), np.uint8)).resize(
        size, Image.Resampling.BICUBIC
    )
    for x, y, *colour in rng.integers(0, 255, (12, 5)).tolist():
        ImageDraw.Draw(picture).ellipse((x, y, x + 60, y + 40), fill=tuple(colour))
    return picture.filter(ImageFilter.GaussianBlur(1))


def saved(picture, format, **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def invoice(total):
    page = Image.new("RGB", (600, 400), "white")
    ImageDraw.Draw(page).text((40, 40), f"Invoice\n\nTotal due: {total}", fill="black", font_size=22)
    return page


@pytest.mark.parametrize(
    "picture", [scene(1), scene(2, (100, 80)), invoice(100), Image.new("RGB", (64, 64), "red")]
)
def test_a_re_encoded_picture_hits(cache, picture, tmp_path):
    number = numbering(cache, "image")
    picture.save(tmp_path / "copy.bmp")
    half = picture.resize((picture.width // 2, picture.height // 2), Image.Resampling.LANCZOS)
    copies = [saved(picture, "PNG"), saved(picture, "JPEG", quality=60), saved(picture, "WEBP"), half]
    assert [number(copy) for copy in (picture, *copies, np.asarray(picture), tmp_path / "copy.bmp")] == [
        0
    ] * 7


def test_a_different_picture_misses(cache):
    number, marked = numbering(cache, "image"), scene(1)
    ImageDraw.Draw(marked).rectangle((400, 300, 412, 312), fill="black")
    pictures = [scene(1), scene(2), marked, scene(1).convert("L"), scene(1).resize((360, 360)), invoice(100)]
    pictures += [invoice(700), *(Image.new("RGB", (64, 64), colour) for colour in ("red", "blue", "#4c4c4c"))]
    pictures += [b"not a picture", saved(scene(1), "PNG")[:500]]
    assert [number(picture) for picture in pictures] == list(range(len(pictures)))


def test_memoize_matches_video_frames_loosely_and_other_arguments_exactly(cache):
    numbers = itertools.count()
    describe = cache.memoize(lambda frames, question: next(numbers), match="image", version=1)
    clip = [scene(seed) for seed in range(3)]
    again = [Image.open(io.BytesIO(saved(frame, "JPEG"))) for frame in clip]
    assert describe(clip, "what?") == describe(again, "what?") == 0
    assert describe(np.stack(clip), "what?") == describe(np.stack(again), "what?") == 1
    assert [describe(again, "who?"), describe([*again[:2], scene(9)], "what?")] == [2, 3]


def speech(syllables, rate=16_000):
    """A quarter of a second of a voiced sound for each number, with a pitch and formants of its own."""
    time, sounds = np.arange(rate // 4) / rate, []
    for syllable in syllables:
        pitch, *formants = np.random.default_rng(syllable).uniform((100, 300, 1000), (180, 900, 2500))
        harmonics = np.arange(pitch, 3800, pitch)[:, None]
        strengths = sum(1 / (1 + ((harmonics - formant) / 120) ** 2) for formant in formants)
        sounds.append((strengths * np.sin(2 * np.pi * harmonics * time)).sum(axis=0) * np.hanning(len(time)))
    return np.concatenate(sounds) / 8


def recorded(samples, format="WAV", rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format)
    return file.getvalue()


def test_a_re_encoded_clip_hits_and_one_other_syllable_misses(cache):
    number, clip = numbering(cache, "audio"), speech(range(12))
    copies = [recorded(clip, format) for format in ("WAV", "FLAC", "MP3", "OGG")]
    copies += [recorded(speech(range(12), 44_100), rate=44_100), recorded(np.pad(clip, (400, 900)) / 2)]
    assert [number(copy) for copy in copies] == [0] * 6
    tones = [np.sin(np.arange(16_000) * pitch * np.pi / 8000) / 2 for pitch in (440, 466, 6000, 7000)]
    others = [speech([*range(5), 50, *range(6, 12)]), speech(range(11)), clip[::-1], *tones, np.zeros(16_000)]
    assert [number(recorded(other)) for other in others] == list(range(1, 9))


def test_memoize_matches_bare_samples(cache):
    numbers, clip = itertools.count(), speech(range(8))
    transcribe = cache.memoize(lambda samples, rate: next(numbers), match="audio", version=1)
    decoded, _ = soundfile.read(io.BytesIO(recorded(clip, "OGG")), dtype="int16")
    assert [transcribe(clip, 16_000), transcribe(decoded, 16_000), transcribe(decoded, 8000)] == [0, 0, 1]


@pytest.mark.parametrize("match", ["image", "audio"])
def test_what_a_decoder_cannot_read_is_matched_exactly(cache, match):
    import torch

    number, grid = numbering(cache, match), torch.eye(20)
    items = [grid.to_sparse(), grid.to(torch.float8_e4m3fn), grid.bfloat16(), b"GIF89a", b"RIFF"]
    assert [number(item) for item in items * 2] == [0, 1, 2, 3, 4] * 2
