"""The examples run, learn, follow nn.LSTM's loss curve and refuse bad input in one line."""

import codecs
import importlib
import itertools
import math
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import matplotlib.image
import pytest
import torch
from torch import nn

from lstm_ext import FusedLSTM, FusedLSTMCell, FusedRNN

EXAMPLES = Path(__file__).parents[1] / "examples"
TEXT = "".join(f"Crème brûlée no. {n} costs ${n % 7}.\nÇa va, señor?\n" for n in range(70)).strip()
REPORTS = {
    "long_memory": ["Elman RNN", "Jordan RNN", "1997 LSTM", "forget-gate LSTM", "peephole LSTM"],
    "language_model": ["LSTM"],
    "tagger": ["most frequent tag", "one direction", "bidirectional"],
    "seq2seq": ["plain source, beam 1", "reversed source, beam 2", "ensemble of 2, beam 2"],
    "captioning": ["held-out strips"],
    "neural_turing_machine": ["NTM", "LSTM"],
}


@pytest.fixture
def load(monkeypatch):
    """Imports from examples/, as a script there does."""
    monkeypatch.syspath_prepend(EXAMPLES)
    torch.manual_seed(0)
    return importlib.import_module


@pytest.fixture
def run(load, monkeypatch, capsys, tmp_path):
    """Runs a script's main() with these arguments, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--plots", *map(str, (tmp_path, *arguments))])
        load(name).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(run, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit) as stop:
            run(*arguments)
        assert stop.value.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("name", REPORTS)
def test_reports_and_plots_with_the_chosen_lstm(name, stock, run, load, monkeypatch, tmp_path):
    example, trained = load(name), set()

    def train(name, model, *arguments, **keywords):
        trained.update(type(m) for m in model.modules() if isinstance(m, nn.LSTM | nn.LSTMCell))
        return load("training").train(name, model, *arguments, **keywords)

    monkeypatch.setattr(example, "train", train)
    arguments = ["--steps", 2, *["--stock"] * stock]
    if name == "seq2seq":
        monkeypatch.setattr(example, "HELD_OUT", 40)
        arguments += ["--beam", 2, "--ensemble", 2]
    output = run(name, *arguments)

    for report in ["forget-gate LSTM"] if stock and name == "long_memory" else REPORTS[name]:
        assert re.search(rf"^{report}: .*\d\.\d+(%| bits)", output, re.MULTILINE)
    assert trained and trained <= ({nn.LSTM, nn.LSTMCell} if stock else {FusedLSTM, FusedLSTMCell})
    assert matplotlib.image.imread(tmp_path / f"{name}{'-stock' * stock}.png").std() > 0.05


def test_a_users_file_from_the_command_line(tmp_path):
    (tmp_path / "menu.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    script = EXAMPLES / "language_model.py"
    command = [sys.executable, "-X", "utf8", script, tmp_path / "menu.txt", "--plots", tmp_path]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert f"{len(TEXT)} characters of {len(set(TEXT))} kinds" in done.stdout
    assert float(re.search(r"LSTM: (\S+) bits", done.stdout)[1]) < 1
    assert "language model:" in done.stderr  # the progress bar


@pytest.fixture
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.usefixtures("exact_float32")
def test_fused_and_stock_follow_the_same_loss_curve(load):
    example, training = load("tagger"), load("training")
    utterances = example.load_utterances()[0][:1000]
    curves = []
    for lstm_class in (FusedLSTM, nn.LSTM):
        torch.manual_seed(0)
        model = example.Tagger(lstm_class, example.count_tags(utterances), bidirectional=True)
        losses = example.losses(model.to(training.DEVICE), utterances)
        curves.append(training.train("tagger", model, losses, 40, 0.004))
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert curves[0][-5:].mean() < 0.75 * curves[0][0]


def test_an_lstm_solves_a_lag_of_100_and_an_elman_rnn_does_not(load):
    example, training = load("long_memory"), load("training")
    sequences, sums = example.adding_batch(500, lag=100)
    assert sequences[..., 1].sum(0).eq(2).all() and not sequences[-100:, :, 1].any()
    errors = []
    for model in (example.lstm_adder(FusedLSTM, 4), example.Adder(FusedRNN(2, example.HIDDEN))):
        training.train("adder", model.to(training.DEVICE), example.losses(model, 100), 1000, 0.01)
        errors.append((model(sequences) - sums).square().mean())
    assert errors[0] < 0.005 and errors[1] > 0.1


@pytest.mark.parametrize("members", [1, 2])
def test_a_wide_beam_finds_what_exhaustive_search_does(members, load):
    sequences, device = load("sequences"), load("training").DEVICE
    decoders = [sequences.Decoder(FusedLSTM, 3, 8).to(device) for _ in range(members)]
    states = [tuple(torch.randn(2, 1, 30, 8, device=device)) for _ in decoders]
    for decoder in decoders:  # sharp and slow to end, so that greedy search goes wrong
        decoder.output.weight.data *= 8
        decoder.output.bias.data[sequences.END] -= 1

    def log_probability(answer):
        symbols = torch.tensor([sequences.END, *answer, sequences.END][:4], device=device)
        previous = symbols[:-1, None].expand(-1, 30)
        chances = [d(previous, s)[0].softmax(-1) for d, s in zip(decoders, states, strict=True)]
        return (sum(chances) / members)[range(len(previous)), :, symbols[1:]].log().sum(0)

    answers = [list(a) for n in range(4) for a in itertools.product((1, 2, 3), repeat=n)]
    best = [answers[n] for n in torch.stack([log_probability(a) for a in answers]).argmax(0)]
    assert sequences.beam_search(decoders, states, width=40, longest=3) == best
    assert sequences.beam_search(decoders, states, width=1, longest=3) != best


def test_pronunciations_are_scored_against_the_nearest_reference(load):
    lexicon = {"right": [[9, 9], [1, 2, 3, 4]], "wrong": [[5, 6, 7, 8]]}
    score = load("seq2seq").score
    assert score([[1, 2, 3, 4], [5, 6, 7, 8]], lexicon).endswith("0.00%, BLEU 100.0")
    assert "word error 50.0%, phoneme error 12.50%" in score([[1, 2, 3, 4], [5, 6, 8]], lexicon)


def test_a_strip_shows_its_captions_digits_in_order(load):
    example = load("captioning")
    labels = torch.arange(10)
    strips, captions = example.make_strips(
        ((labels + 1.0).view(10, 1, 1).expand(10, 8, 8), labels), 50
    )
    middles = strips[:, 0, 0, example.PITCH // 2 :: example.PITCH].tolist()
    assert [[shade for shade in row if shade] for row in middles] == captions
    assert {len(caption) for caption in captions} == {1, 2, 3, 4}
    assert example.in_words([1, 10]) == "zero nine"


@pytest.mark.parametrize(("gate", "slot"), [(-50, 8), (50, 0)])
def test_a_head_finds_a_slot_by_content_or_location_and_shifts(gate, slot, load):
    example = load("neural_turing_machine")
    memory = torch.randn(1, example.SLOTS, example.SLOT_WIDTH)
    previous = torch.eye(example.SLOTS)[None, -1:]
    request = torch.cat([memory[0, 7], torch.tensor([200, gate, 0, 0, 50, 0])])
    weights = example.address(request[None, None], memory, previous)
    torch.testing.assert_close(weights[0, 0], torch.eye(example.SLOTS)[slot])


def test_bits_per_character_carries_the_state_across_windows(load):
    example, text = load("language_model"), TEXT * 2
    model = example.LanguageModel(FusedLSTM, sorted(set(text)), 16).to(example.DEVICE).eval()
    model.output.weight.data *= 30
    characters = model.encode(text)
    nats = nn.functional.cross_entropy(model(characters[:-1])[0], characters[1:]).item()
    assert example.bits_per_character(model, text) == pytest.approx(nats / math.log(2), rel=1e-5)


SAVED_AS = {
    "crlf": (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
    "cr": (TEXT.replace("\n", "\r").encode(), "utf-8"),
    "bom": (codecs.BOM_UTF8 + TEXT.encode(), "utf-8"),
    "decomposed accents": (unicodedata.normalize("NFD", TEXT).encode(), "utf-8"),
    "windows": (TEXT.encode("cp1252"), "cp1252"),
    "utf-16": (TEXT.encode("utf-16"), "utf-16"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_text_reads_the_same_however_it_was_saved(form, load, tmp_path):
    content, encoding = SAVED_AS[form]
    (tmp_path / "text").write_bytes(content)
    assert load("language_model").read_text(tmp_path / "text", encoding) == TEXT


BAD_FILES = {
    "No such file": None,
    "is empty": codecs.BOM_UTF8 + b" \r\n",
    "too short: 5 characters": b"Hello",
    "binary": bytes(5000),
    "give its --encoding": TEXT.encode("cp1252"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(cause, refusal, tmp_path):
    if BAD_FILES[cause] is not None:
        (tmp_path / "novel.txt").write_bytes(BAD_FILES[cause])
    line = refusal("language_model", tmp_path / "novel.txt")
    assert cause in line and "novel.txt" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tagger", "--steps", 0], "--steps: must be from 1"),
        (["captioning", "--seed", "x"], "--seed: invalid integer"),
        (["long_memory", "--lag", -1], "--lag: must be from 0"),
        (["seq2seq", "--beam", 0], "--beam: must be from 1"),
        (["neural_turing_machine", "--plots", __file__], "cannot write plots"),
        (["language_model", __file__, "--encoding", "utf-9"], "utf-9 is not a text encoding"),
        (["language_model", "--sentence", "猫"], "characters that the text lacks"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, cause, refusal):
    assert cause in refusal(*arguments)
