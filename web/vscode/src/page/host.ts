/** Messages between the webview and the extension host. */

import { decode } from "@msgpack/msgpack";
import type { Message } from "@weirmq/client/model";
import { useEffect, useEffectEvent } from "react";
import type { PageMessage, HostMessage } from "../model";

const editor = acquireVsCodeApi();
const hostMessages = new EventTarget();

addEventListener("message", ({ data }: MessageEvent<Uint8Array>) => {
  const message = decode(data) as HostMessage;
  if (message.type === "state" && message.update) {
    const { messages = [], topics = [] } = message.update;
    const ofTopics = topics.flatMap(({ last, previous }) => (previous ? [last, previous] : last));
    [...messages, ...ofTopics].forEach(detach);
  }
  hostMessages.dispatchEvent(new CustomEvent("message", { detail: message }));
});

/** Copies an MQTT message's bytes, so that it does not keep the whole update's buffer alive. */
function detach(message: Message): void {
  message.payload = message.payload.slice();
  message.correlationData = message.correlationData?.slice();
}

export function send(message: PageMessage): void {
  editor.postMessage(message);
}

export function useHostMessages(handle: (message: HostMessage) => void): void {
  const listener = useEffectEvent((event: Event) => handle((event as CustomEvent<HostMessage>).detail));
  useEffect(() => {
    const own = (event: Event) => listener(event);
    hostMessages.addEventListener("message", own);
    return () => hostMessages.removeEventListener("message", own);
  }, []);
}
