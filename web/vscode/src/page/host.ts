/** The page's line to the extension host. */

import { decode } from "@msgpack/msgpack";
import type { Message } from "@weirmq/client/model";
import { useEffect, useEffectEvent } from "react";
import type { FromPage, ToPage } from "../model";

const editor = acquireVsCodeApi();
const letters = new EventTarget();

addEventListener("message", ({ data }: MessageEvent<Uint8Array>) => {
  const letter = decode(data) as ToPage;
  if (letter.is === "state" && letter.update) {
    const { messages = [], topics = [] } = letter.update;
    [...messages, ...topics.map(({ last }) => last)].forEach(detach);
  }
  letters.dispatchEvent(new CustomEvent("letter", { detail: letter }));
});

/** Or else one message would keep the whole letter in memory. */
function detach(message: Message): void {
  message.payload = message.payload.slice();
  message.correlationData = message.correlationData?.slice();
}

export function send(letter: FromPage): void {
  editor.postMessage(letter);
}

export function useLetters(handle: (letter: ToPage) => void): void {
  const listener = useEffectEvent((event: Event) => handle((event as CustomEvent<ToPage>).detail));
  useEffect(() => {
    const own = (event: Event) => listener(event);
    letters.addEventListener("letter", own);
    return () => letters.removeEventListener("letter", own);
  }, []);
}
