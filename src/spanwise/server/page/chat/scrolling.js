// Keeps the newest text in sight, unless the user has scrolled up.

import { byId } from "../dom.js";

const NEAR_END = 24; // pixels
const scroller = byId("transcript");
let follows = true;
let lastTop = 0;

export function follow() {
  follows = true;
  keepUp();
}

function keepUp() {
  if (!follows || !scroller.clientHeight) return;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (!clientHeight) return; // another view is open
  if (scrollHeight - scrollTop - clientHeight < (scrollTop < lastTop ? 2 : NEAR_END)) follows = true;
  else if (scrollTop < lastTop) follows = false;
  lastTop = scrollTop;
};

/** For when the user opens something that they mean to read where it is. */
export const stayPut = () => (follows = false);

const observer = new ResizeObserver(keepUp);
observer.observe(scroller);
observer.observe(byId("turns"));
