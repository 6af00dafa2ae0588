// Requests to the server. A failure is an Error whose message can be shown as it is.

const token = new URLSearchParams(location.search).get("token");

export class Unreachable extends Error {}

export function url(route, query = {}) {
  return `api/${route}?${new URLSearchParams({ ...query, token })}`;
}

export async function get(route, query, options) {
  const response = await fetch(url(route, query), options).catch(() => {
    throw new Unreachable("The dashboard’s server does not answer. Runs go on without it.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Send a command, and wait for the step at which it took effect. */
export async function send(run, command) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(command) };
  return (await get("command", { run }, options)).step;
}
