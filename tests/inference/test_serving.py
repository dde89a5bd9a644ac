"""One `Predictor` under a web server: threads, forks, and files that change."""

import multiprocessing
import pickle
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minbert_fast import FallbackWarning, InputError, Predictor
from minbert_fast.inference import overlap
from tests.inference.saved import dev_examples, save_untrained

pytestmark = pytest.mark.filterwarnings("ignore::minbert_fast.errors.TruncationWarning")
TEXTS = dev_examples("sst")[0]


@pytest.fixture(params=["tiny_bert", "tiny_roberta"], ids=["bare", "through transformers"])
def folder(request, tmp_path):
    return save_untrained(tmp_path / "model", request.getfixturevalue(request.param))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_threads_get_what_each_would_alone(folder, precision):
    predictor = Predictor(folder, precision=precision)
    calls = [[*TEXTS[start:], "a man " * 300] for start in range(len(TEXTS))] * 3

    def call(texts):
        return predictor.probabilities(texts, "sst")

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(call, calls))
    for texts, found in zip(calls, together, strict=True):
        np.testing.assert_array_equal(found, call(texts))


def test_a_processor_with_no_product_warns_and_gives_the_same(model, monkeypatch):
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        expected = Predictor(model, device="cpu").embed(TEXTS)
    monkeypatch.setenv("MINBERT_CPU_ISA", "portable")
    with pytest.warns(FallbackWarning, match="without packed weights, because we have no product"):
        predictor = Predictor(model, device="cpu")
    np.testing.assert_allclose(predictor.embed(TEXTS), expected, atol=1e-5)


def test_a_call_is_not_warned_of_what_another_cut(predictor):
    def failing():
        yield from ["a man " * 300] * 7
        yield None

    with pytest.raises(InputError):
        predictor.predict(failing(), "sst")
    with warnings.catch_warnings(action="error"):
        predictor.predict(["a man"], "sst")


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_it_works_in_a_child_of_a_process_that_has_used_it(predictor):
    expected, context = predictor.embed(TEXTS), multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(predictor.embed(TEXTS)))
    child.start()
    try:
        np.testing.assert_array_equal(results.get(timeout=60), expected)
    finally:
        child.kill()
    np.testing.assert_array_equal(predictor.embed(TEXTS), expected)


def test_it_owns_its_weights(folder, tmp_path):
    predictor = Predictor(folder)
    expected = predictor.probabilities(TEXTS, "sst")
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    shutil.rmtree(folder)
    np.testing.assert_array_equal(predictor.probabilities(TEXTS, "sst"), expected)
    predictor.export(tmp_path / "stock", "sst")
    exported = Predictor(tmp_path / "stock").probabilities(TEXTS)
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_a_pickle_packs_its_weights_again(folder):
    predictor = Predictor(folder, precision="int8")
    twin = pickle.loads(pickle.dumps(predictor))
    np.testing.assert_array_equal(twin.embed(TEXTS), predictor.embed(TEXTS))


def test_the_next_chunk_is_prepared_meanwhile_and_the_source_stays_on_its_thread():
    readers, second_is_ready = set(), threading.Event()

    def source():
        for number in range(4):
            readers.add(threading.current_thread())
            yield [number]

    def prepare(part):
        if part == [1]:
            second_is_ready.set()
        return -part[0]

    results = overlap.prepared(source(), prepare)
    assert next(results) == ([0], 0) and second_is_ready.wait(60)
    assert list(results) == [([1], -1), ([2], -2), ([3], -3)]
    assert readers == {threading.current_thread()}


def test_fp16_is_refused_on_a_cpu(model):
    with pytest.raises(InputError, match="fp16 needs a GPU"):
        Predictor(model, device="cpu", precision="fp16")
