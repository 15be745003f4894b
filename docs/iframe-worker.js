// Browsers refuse to start a worker from a file: URL, and the site's search runs in one.
// On disk, this runs the worker's script in a hidden frame instead.
if (location.protocol === "file:") {
  window.Worker = class {
    #frame = document.createElement("iframe");
    #loaded;

    constructor(url) {
      this.#frame.hidden = true;
      document.body.append(this.#frame);
      const scope = this.#frame.contentWindow;
      scope.postMessage = (data) => this.onmessage?.({ data: structuredClone(data) });
      const script = scope.document.createElement("script");
      script.src = url;
      this.#loaded = new Promise((resolve) => (script.onload = resolve));
      scope.document.head.append(script);
    }

    async postMessage(message) {
      const data = structuredClone(message);
      await this.#loaded;
      this.#frame.contentWindow?.dispatchEvent(new MessageEvent("message", { data }));
    }

    terminate() {
      this.#frame.remove();
    }
  };
}
