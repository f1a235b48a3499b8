// Makes an element's content that of a newer copy, by changing only what differs and nothing that is selected.

function isSelected(node, from = 0) {
  const selection = getSelection();
  if (selection.isCollapsed) return false;
  const selected = selection.getRangeAt(0);
  const endsBefore = selected.endContainer === node && selected.endOffset <= from;
  return selected.intersectsNode(node) && !endsBefore;
}

function patchText(node, text) {
  const before = node.data;
  let shared = 0;
  while (shared < before.length && before[shared] === text[shared]) shared += 1;
  if (shared < node.length && isSelected(node, shared)) return false;
  node.replaceData(shared, node.length - shared, text.slice(shared));
  return true;
}

function patchNode(node, wanted) {
  if (node.isEqualNode(wanted)) return true;
  if (node instanceof Text && wanted instanceof Text) return patchText(node, wanted.data);
  if (node.cloneNode().isEqualNode(wanted.cloneNode())) return patch(node, wanted);
  if (isSelected(node)) return false;
  node.replaceWith(wanted.cloneNode(true));
  return true;
}

/** Returns false if it had to stop at the selection. */
export function patch(element, wanted) {
  const [nodes, wantedNodes] = [[...element.childNodes], [...wanted.childNodes]];
  for (const [index, node] of wantedNodes.entries()) {
    if (!nodes[index]) element.append(node.cloneNode(true));
    else if (!patchNode(nodes[index], node)) return false;
  }
  const spare = nodes.slice(wantedNodes.length);
  if (spare.some((node) => isSelected(node))) return false;
  for (const node of spare) node.remove();
  return true;
}
