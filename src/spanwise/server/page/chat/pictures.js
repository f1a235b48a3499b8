// Pictures as they are kept and sent: data URLs, of no more pixels than a model has use for.

const MAX_FILE_MIB = 100;
const MAX_SIDE = 2048;
const SMALL_BYTES = 2 ** 20;
const AS_THEY_ARE = /^data:[^,]*,(\/9j\/|iVBOR)/; // how JPEG and PNG begin in base64

const urlOf = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });

export const base64Of = ({ url }) => url.slice(url.indexOf(",") + 1);

/** Browsers, and the server, tell a picture's format from its bytes. */
export const fromBase64 = (data, name) => ({ name, url: `data:application/octet-stream;base64,${data}` });

async function scaledDown(blob) {
  const bitmap = await createImageBitmap(blob); // upright, whatever its EXIF says
  const scale = Math.min(MAX_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const whole = scale === 1 && blob.size <= SMALL_BYTES && (await urlOf(blob));
  if (whole && AS_THEY_ARE.test(whole)) return whole;
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(Math.round(side * scale), 1));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return urlOf(await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
}

export async function readPicture(file) {
  if (file.size > MAX_FILE_MIB * 2 ** 20) throw new Error(`it is over ${MAX_FILE_MIB} MiB.`);
  try {
    return { name: file.name, url: await scaledDown(file) };
  } catch {
    throw new Error("this browser can't read it as a picture. Use JPEG, PNG or WebP.");
  }
}

const sendable = new WeakMap();

/** An imported picture is kept as it came, and may be large, or in a format that only the server reads. */
export function urlToSend(picture) {
  if (picture.url.length <= 2 * SMALL_BYTES) return picture.url;
  if (!sendable.has(picture)) {
    const bytes = Uint8Array.from(atob(base64Of(picture)), (character) => character.charCodeAt(0));
    sendable.set(picture, scaledDown(new Blob([bytes])).catch(() => picture.url));
  }
  return sendable.get(picture);
}
