from PIL import Image
from playwright.sync_api import expect

import vitforge
from tests.support.serving import running
from tests.support.tasks import from_pyramid

DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def test_chosen_and_dropped_pictures_show_their_classes(page, client, pets, images, files):
    page.goto(client.url)
    page.set_input_files("#files", [images / "000.png", images / "001.png"])
    for number, right in enumerate(pets.predict(files[:2])):
        card = page.locator("article").nth(number)
        expect(card.locator("li span")).to_have_text(right.labels)
        expect(card.locator("li b").first).to_have_text(f"{right.probabilities[0]:.1%}")
        expect(card.locator("img")).to_have_js_property("naturalWidth", 72)
        expect(card.locator(".hash")).to_contain_text(client.repository.models["pets"].hash)
    page.evaluate(DROP, ["<img src=x onerror=alert(1)>.jpg", list(b"text")])
    expect(page.locator("h2").first).to_have_text("<img src=x onerror=alert(1)>.jpg")
    expect(page.locator(".error")).to_contain_text("not an image")


def test_page_asks_for_the_key(page, pets, files, monkeypatch):
    monkeypatch.setenv("VITFORGE_API_KEY", "secret")
    with running({"a b#é": pets}) as client:
        page.goto(client.url)
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        page.evaluate(DROP, ["a.png", list(files[0])])
        expect(page.locator("li")).to_have_count(5)


def test_a_wrong_key_is_named_and_the_card_is_retried(page, pets, files, monkeypatch):
    monkeypatch.setenv("VITFORGE_API_KEY", "secret")
    with running({"pets": pets}) as client:
        page.goto(client.url)
        page.evaluate(DROP, ["a.png", list(files[0])])
        expect(page.locator(".error")).to_have_text("Enter the server's API key.")
        for key in ("wrong", "clé…", "secret"):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#notice")).to_have_text(
                "" if key == "secret" else "The server refused that API key."
            )
        expect(page.locator("li")).to_have_count(5)


def test_outages_get_a_sentence_and_another_try(page, client, files):
    page.goto(client.url)
    expect(page.locator("option")).to_have_count(1)
    page.route("**/v*/**", lambda route: route.abort())
    page.evaluate(DROP, ["a.png", list(files[0])])
    expect(page.locator(".error")).to_contain_text("The server cannot be reached")
    page.route("**/v*/**", lambda route: route.fulfill(status=502, body="<html>Bad Gateway"))
    page.click("article button")
    expect(page.locator(".error")).to_contain_text("answered with status 502")
    page.unroute_all()
    expect(page.locator("li")).to_have_count(5, timeout=20_000)


def test_a_proxys_upload_limit_is_not_tried_again(page, client, files):
    page.route("**/predict*", lambda route: route.fulfill(status=413, body="<html>Too Large"))
    page.goto(client.url)
    page.evaluate(DROP, ["a.png", list(files[0])])
    expect(page.locator(".error")).to_contain_text("refused a picture this large")
    expect(page.locator("article button")).to_be_hidden()


def test_a_mask_fits_a_phone_and_says_what_the_crop_left_out(page, files, tmp_path):
    page.set_viewport_size({"width": 360, "height": 700})
    with (
        vitforge.load(from_pyramid(tmp_path / "bundle", "segmentation")) as segmenter,
        running({"a-long-name" * 6: segmenter}) as client,
    ):
        page.goto(client.url)
        page.evaluate(DROP, ["a.png", list(files[0])])
        left_out = 1 - sum(segmenter.predict(files[:1])[0].shares)
        expect(page.locator(".note")).to_contain_text(f"the dark {left_out:.1%}")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_tiff_gets_a_placeholder_and_a_folder_a_sentence(page, client, images, tmp_path):
    Image.open(images / "000.png").save(tmp_path / "scan.tiff")
    page.goto(client.url)
    page.set_input_files("#files", tmp_path / "scan.tiff")
    expect(page.locator("li")).to_have_count(5)
    expect(page.locator(".placeholder")).to_be_visible()
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(images)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 100, "data": data})
    expect(page.locator(".error")).to_contain_text("This is a folder")
