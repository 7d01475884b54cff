from playwright.sync_api import expect

from tests.support.serving import running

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
