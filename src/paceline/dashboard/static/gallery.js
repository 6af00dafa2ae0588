// The text and images that the open run has shown, each with a slider over its steps.

import { get, url } from "./api.js";
import { byId, el, keep, write } from "./dom.js";
import { count } from "./words.js";

/** `lasts` has each name's last item, and the `count` of its items. */
export function showGallery(run, lasts) {
  const keys = lasts.map(({ name }) => JSON.stringify([run, name]));
  const cards = keep(byId("gallery"), keys, (key) => new Card(...JSON.parse(key)));
  cards.forEach((card, place) => card.update(lasts[place]));
}

class Card {
  #last = null;
  #follows = true; // whether the slider is at its end, where it stays as new items come
  #isFetching = false;

  constructor(run, name) {
    Object.assign(this, { run, name });
    this.step = el("span");
    this.text = el("pre", { tabIndex: 0 });
    this.image = el("img", { alt: name });
    this.image.onload = () => this.image.classList.toggle("coarse", this.image.naturalWidth < 400);
    this.slider = el("input", { type: "range", min: 0, ariaLabel: `Step of ${name}` });
    this.slider.oninput = () => {
      this.#follows = this.slider.value === this.slider.max;
      this.#fetch();
    };
    const heading = el("div.heading", {}, el("h2", {}, name), this.step);
    const parts = [heading, this.text, this.image, this.slider];
    this.node = el("figure.shown.card", { ariaLabel: name }, ...parts);
  }

  update(last) {
    if (last === this.#last) return;
    const wasRewound = last.count <= this.#last?.count;
    this.#last = last;
    this.slider.max = last.count - 1;
    this.slider.hidden = last.count < 2;
    if (this.#follows) {
      this.slider.value = this.slider.max;
      this.#show(last);
    } else if (wasRewound) this.#fetch();
  }

  /** One request at a time, however fast the slider is dragged. */
  async #fetch() {
    if (this.#isFetching) return;
    this.#isFetching = true;
    for (let number = null; number !== this.slider.value;) {
      number = this.slider.value;
      const item = get("shown", { run: this.run, name: this.name, number });
      this.#show(await item.catch((error) => ({ text: error.message })));
    }
    this.#isFetching = false;
  }

  #show({ step, text, image }) {
    write(this.step, step === undefined ? "" : `step ${count(step)}`);
    this.slider.ariaValueText = this.step.textContent;
    this.text.hidden = text === undefined;
    this.image.hidden = !image;
    write(this.text, text ?? "");
    if (image) this.image.src = url("page/image", { run: this.run, name: image });
  }
}
