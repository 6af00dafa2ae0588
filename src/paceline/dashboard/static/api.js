// Requests to the server. A failure is an Error whose message can be shown as it is.

const token = new URLSearchParams(location.search).get("token");

/** A list in `query` gives its key several times, and null leaves it out. */
export function url(path, query = {}) {
  const pairs = Object.entries({ ...query, token }).flatMap(([key, values]) =>
    [values ?? []].flat().map((value) => [key, value]),
  );
  return `${path}?${new URLSearchParams(pairs)}`;
}

/** The answer, or null if the server has nothing new to say. */
export async function get(route, query, options) {
  const response = await fetch(url(`page/${route}`, query), options).catch(() => {
    throw new Error("The dashboard’s server does not answer. Runs go on without it.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

export function post(route, query, body) {
  const headers = { "Content-Type": "application/json" };
  return get(route, query, { method: "POST", headers, body: JSON.stringify(body) });
}

/** A `get` that asks the server only if the query or the `stamp` differs from the last one. */
export function remembered(route) {
  let [key, answer] = [null, null];
  return async (query, stamp) => {
    const wanted = JSON.stringify([query, stamp]);
    if (wanted !== key) [answer, key] = [await get(route, query), wanted];
    return answer;
  };
}
