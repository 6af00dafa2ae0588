// The text and images that the open run has logged, each with a slider over its steps.

import { get, url } from "./api.js";
import { byId, el, keep, write } from "./dom.js";
import { change, view } from "./view.js";
import { count } from "./words.js";

/** `lasts` has each name's last item, and the `count` of its items. */
export function showGallery(run, lasts) {
  const keys = lasts.map(({ name }) => JSON.stringify([run, name]));
  const cards = keep(byId("gallery"), keys, (key) => new Card(...JSON.parse(key)));
  cards.forEach((card, at) => card.update(lasts[at]));
}

class Card {
  #last = null;
  #wanted = null; // the `number` of the item to show
  #isLoading = false;

  constructor(run, name) {
    Object.assign(this, { run, name });
    this.step = el("span");
    this.text = el("pre", { tabIndex: 0, hidden: true });
    this.link = el("a", { target: "_blank", title: "Open at full size", hidden: true });
    this.slider = el("input", { type: "range", min: 0, ariaLabel: `Step of ${name}` });
    this.slider.oninput = () => {
      // At its end the slider is left out of the link, and follows the run.
      const own = this.slider.value === this.slider.max ? [] : [`${this.slider.value} ${name}`];
      const others = view.item.filter((each) => !this.#isOwn(each));
      change({ item: [...others, ...own] }, { quietly: true });
      this.update(this.#last);
    };
    const loading = el("span.loading", {}, "Loading…");
    const heading = el("div.heading", {}, el("h2", {}, name), loading, this.step);
    const parts = [heading, this.text, this.link, this.slider];
    this.node = el("figure.media.card", { ariaLabel: name }, ...parts);
  }

  #isOwn = (item) => /^\d+ (.*)$/s.exec(item)?.[1] === this.name;

  update(last) {
    const chosen = parseInt(view.item.find(this.#isOwn) ?? last.count);
    const number = Math.min(chosen, last.count - 1);
    const wasRewound = last !== this.#last && last.count <= this.#last?.count;
    this.#last = last;
    Object.assign(this.slider, { max: last.count - 1, value: number, hidden: last.count < 2 });
    if (number === this.#wanted?.number && !wasRewound) return;
    this.#wanted = { number };
    this.#load();
  }

  /** One item at a time, however fast the slider is dragged. A step shows only with its image. */
  async #load() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    this.node.ariaBusy = "true";
    for (let asked = null; asked !== this.#wanted; ) {
      asked = this.#wanted;
      this.#show(await this.#fetch(asked.number).catch((error) => ({ text: error.message })));
    }
    this.node.ariaBusy = "false";
    this.#isLoading = false;
  }

  async #fetch(number) {
    const { run, name } = this;
    const isLast = number === this.#last.count - 1;
    const item = isLast ? this.#last : await get("media", { run, name, number });
    if (!item.image) return item;
    const image = el("img", { src: url("page/image", { run, name: item.image }), alt: name });
    const missing = { step: item.step, text: "This image cannot be read." };
    return image.decode().then(
      () => ({ step: item.step, image }),
      () => missing,
    );
  }

  #show({ step, text, image }) {
    write(this.step, step === undefined ? "" : `step ${count(step)}`);
    this.slider.ariaValueText = this.step.textContent;
    this.text.hidden = text === undefined;
    this.link.hidden = !image;
    write(this.text, text ?? "");
    if (!image) return;
    image.classList.toggle("coarse", image.naturalWidth < 400);
    this.link.href = image.src;
    this.link.replaceChildren(image);
  }
}
