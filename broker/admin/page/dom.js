// Everything from the gateway enters the page through these functions, as text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 * @returns {Kind}
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * Makes a node's children the given ones. What has not changed stays, with its selection and scroll position.
 * @param {Node} parent
 * @param {...(Node | string)} children
 * @returns {void}
 */
export function fill(parent, ...children) {
  for (const [i, child] of children.entries()) {
    const wanted = typeof child === "string" ? document.createTextNode(child) : child;
    const present = parent.childNodes[i];
    if (!present) parent.appendChild(wanted);
    else if (present.cloneNode().isEqualNode(wanted.cloneNode())) fill(present, ...wanted.childNodes);
    else parent.replaceChild(wanted, present);
  }
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/**
 * Shows the characters that are invisible, or that would reorder the text around them, as escapes.
 * @param {string} text
 * @returns {string}
 */
export function visible(text) {
  return text.replace(/[^\P{C}\n\t]/gu, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}
