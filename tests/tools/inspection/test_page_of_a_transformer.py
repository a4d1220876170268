"""The page of a Keras transformer, as a user would go through it."""

import keras
import pytest

from tests.support import browser as browsers
from tests.support.browser import answer, details, labels
from tests.support.shell import graphwright as command

FLAGS = "--freeze", "--constant-budget=0"
WIDTH = 256
"""So wide that TensorFlow's plain kernel reads a stored matrix faster than its fused one."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    keras.utils.set_random_seed(0)
    folder, layers = tmp_path_factory.mktemp("transformer"), keras.layers
    x = tokens = keras.Input((None, WIDTH), name="tokens")
    for i in range(2):
        mixed = layers.MultiHeadAttention(2, 8, bias_initializer="normal", name=f"attention{i}")
        x = layers.LayerNormalization(name=f"norm{i}")(x + mixed(x, x))
        x = layers.Dense(WIDTH, "relu", bias_initializer="normal", name=f"wide{i}")(x)
    head = layers.Dense(3, bias_initializer="normal", name="head")
    keras.Model(tokens, head(layers.GlobalAveragePooling1D()(x)), name="net").export(folder / "in")
    flags = "-o", folder / "out", *FLAGS, "--report", folder / "report.html"
    assert command("optimize", folder / "in", *flags).status == 0
    return folder


@pytest.fixture
def page(browser, folder):
    with browsers.opened(browser, folder / "report.html") as opened:
        yield opened


def scope(page):
    return page.locator("#path button").last.inner_text()


def box(page, side, label):
    return page.locator(f"#{side} .box:not(.outside):has(text:text-is('{label}'))")


def scroll_of(page, side):
    return page.locator(f"#{side} .canvas").evaluate("x => [x.scrollLeft, x.scrollTop]")


def is_in_sight(page, side):
    inner, outer = (page.locator(f"#{side} {x}").bounding_box() for x in (".chosen", ".canvas"))
    sizes = ("x", "width"), ("y", "height")
    return all(outer[a] <= inner[a] <= outer[a] + outer[b] - inner[b] for a, b in sizes)


def test_one_attention_block_before_and_after(page):
    """The export has two signatures, so each name is there twice, and only origins tell which."""
    box(page, "after", "attention0").click()
    steps = {"query/Add", "einsum/Einsum", "Softmax", "attention_output/BiasAdd"}
    assert scope(page) == "attention0"
    assert all(steps <= set(labels(page, side)) for side in ("before", "after"))
    box(page, "before", "key/einsum/Einsum").click()
    assert "Einsum removed" in details(page) and "by einsum_to_matmul" in details(page)

    box(page, "before", "Softmax").click()
    assert "Softmax kept What happened Copied out of its function by inline_call" in details(page)
    assert page.locator(".chosen rect.kept").count() == 2
    page.fill("#search", "attention0 op:softmax")
    first, second = page.locator("#results li").all_inner_texts()
    assert "another signature" in second and "another signature" not in first

    box(page, "before", "Softmax").click()
    page.click("#details li:has-text('Reads') button >> nth=0")
    assert "attention0/Mul kept" in details(page) and scope(page) == "attention0"
    bias = "attention0/attention_output/BiasAdd/ReadVariableOp"
    page.fill("#search", f"{bias} merge_duplicate")
    assert "Removed by merge_duplicate" in details(page)
    page.click("#details li:has-text('in favour of') button >> nth=-1")
    assert f"{bias} changed" in details(page)
    assert "Const giving f32[256]" in details(page)


def test_the_output_is_the_same_with_and_without_a_page(folder):
    assert command("optimize", folder / "in", "-o", folder / "plain", *FLAGS).status == 0
    assert browsers.graph_bytes(folder / "plain") == browsers.graph_bytes(folder / "out")


def test_each_unfused_matmul_has_its_own_reason(page, folder):
    assert "a Reshape lies between it and its BiasAdd" in answer(page, "wide0 op:MatMul")
    assert "fuse_layer fits, but it is not for the target portable. Add --target cpu." in answer(
        page, "head op:MatMul"
    )
    assert page.locator("#steps code").all_inner_texts() == [
        "--target cpu",
        "-o MODEL.onnx --signature serving_default",
    ]
    assert browsers.follow_advice(page, folder / "in", FLAGS, folder / "out") >= 1


def test_a_model_that_is_not_frozen_has_its_calls_opened_on_both_sides(browser, folder):
    flags = "-o", folder / "trainable", "--report", folder / "trainable.html"
    assert command("optimize", folder / "in", *flags).status == 0
    with browsers.opened(browser, folder / "trainable.html") as page:
        box(page, "before", "attention1").click()
        assert {"query/einsum/Einsum", "Softmax"} <= set(labels(page, "after"))
        assert "as their shape is not known" in answer(page, "head op:MatMul")
        assert "head/MatMul kept" in details(page)


def test_back_reload_and_a_link_keep_the_place_and_the_search(page, browser, folder):
    first = scope(page)
    box(page, "before", "attention1").click()
    page.locator("#search").press_sequentially("head op:matmul")
    chosen, url = details(page), page.url
    assert "head/MatMul kept" in chosen
    page.go_back()
    assert (scope(page), page.input_value("#search")) == ("attention1", "")
    page.go_back()
    assert scope(page) == first
    with browsers.opened(browser, folder / "report.html", url[url.index("#") :]) as other:
        assert (details(other), other.input_value("#search")) == (chosen, "head op:matmul")
        assert is_in_sight(other, "before") and is_in_sight(other, "after")
    with browsers.opened(browser, folder / "report.html", "#graph=%&scope=gone&node=gone") as other:
        assert scope(other) == first


def test_zooming_and_selecting_keep_the_scroll_position_and_a_search_moves_it(page):
    page.fill("#search", "attention0 op:softmax")
    for _ in range(2):
        page.click("#before button:text-is('zoom in')")
    middle = "x => (x.scrollTop + x.clientHeight / 2) / x.scrollHeight"
    before = page.locator("#before .canvas").evaluate(middle)
    page.click("#before button:text-is('zoom in')")
    assert page.locator("#before .canvas").evaluate(middle) == pytest.approx(before, abs=0.01)
    other = box(page, "before", "query/einsum/Einsum")
    other.scroll_into_view_if_needed()
    position = scroll_of(page, "before"), page.evaluate("scrollY")
    other.click()
    assert position == (scroll_of(page, "before"), page.evaluate("scrollY"))
    page.fill("#search", "attention0/attention_output/BiasAdd")
    assert scroll_of(page, "before") != position[0] and is_in_sight(page, "before")


def test_the_keyboard(page):
    def focus():
        return page.evaluate("document.activeElement.id || document.activeElement.textContent")

    page.fill("#search", "op:softmax")
    assert 0 < page.locator("#after .chosen").bounding_box()["y"] < 900 - 38
    for key, name in ("ArrowDown", "attention1"), ("ArrowUp", "attention0"):
        page.keyboard.press(key)
        assert name in page.inner_text("#results [aria-selected=true]")
        assert (scope(page), focus()) == (name, "search")
    page.locator("#path button").nth(-2).press("Enter")
    assert focus() == scope(page)
    box(page, "after", "attention1").press("Enter")
    assert scope(page) == "attention1" and page.locator("#after .box:focus").count() == 1
    box(page, "after", "Softmax").press("Space")
    assert page.locator("#after .chosen:focus").count() == 1
    page.locator("#after button:text-is('zoom out')").press("Enter")
    assert focus() == "zoom out"
    page.locator("#details li:has-text('Reads') button").first.press("Enter")
    assert page.locator("#details:focus-within").count() == 1


def test_a_narrow_window(browser, folder):
    with browsers.opened(browser, folder / "report.html", "#search=matmul", width=375) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        line = 1.5 * 14 * 1.45
        for each in page.locator("#timeline b, #timeline button, #ops button").all():
            assert each.bounding_box()["height"] < line
        assert is_in_sight(page, "before")
