// Drives `agent-runner mcp` with the official client, in the directory that is its project.
// The arguments are the program and its flags.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [command, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));

const call = (name, args, options) => client.callTool({ name, arguments: args }, undefined, options);
async function ok(name, args) {
  const result = await call(name, args);
  assert.ok(!result.isError, result.content[0].text);
  assert.deepEqual(JSON.parse(result.content[0].text), result.structuredContent);
  return result.structuredContent;
}
async function refused(name, args, code) {
  const result = await call(name, args);
  const { error } = JSON.parse(result.content[0].text);
  assert.deepEqual([result.isError, error?.code], [true, code], result.content[0].text);
  return error;
}

// From here on the client checks each result against its tool's schema.
const { tools } = await client.listTools();
console.log(tools.map((tool) => tool.name).join(" "));

// Run, edit, and run again.
assert.equal((await ok("workspace_exec", { command: "sh check.sh", cwd: null })).exit_code, 1);
assert.deepEqual((await ok("workspace_list", {})).entries, ["answer", "check.sh"]);
await ok("workspace_checkpoint", {});
await ok("workspace_write", { path: "scratch/note", content: "a <b> & a" });
assert.equal((await ok("workspace_read", { path: "scratch/note" })).content, "a <b> & a");
await refused("workspace_edit", { path: "scratch/note", old_text: "a", new_text: "c" }, "request.conflict");
await ok("workspace_restore", {});
await refused("workspace_read", { path: "scratch/note" }, "not_found");
await ok("workspace_edit", { path: "answer", old_text: "41", new_text: "42" });
assert.equal((await ok("workspace_exec", { command: "sh check.sh && git init -q" })).exit_code, 0);
assert.deepEqual((await ok("workspace_grep", { pattern: "^42" })).matches, ["answer:1:42"]);
assert.match((await ok("workspace_git", { operation: "status", args: ["--short"] })).stdout, /\?\? answer/);

// Bring the work back, twice. The user's own edit is never overwritten.
assert.match((await ok("workspace_diff")).patch, /-41\n\+42/);
assert.equal(readFileSync("answer", "utf8"), "41\n");
for (const answer of ["42\n", "43\n"]) {
  await ok("workspace_write", { path: "answer", content: answer });
  assert.deepEqual((await ok("workspace_apply", {})).applied, ["modified answer"]);
  assert.equal(readFileSync("answer", "utf8"), answer);
}
assert.equal((await ok("workspace_diff", {})).patch, "");
writeFileSync("answer", "the user's\n");
await ok("workspace_write", { path: "answer", content: "44\n" });
await refused("workspace_apply", {}, "request.conflict");

// Refusals say what to change.
assert.match((await refused("workspace_exec", { command: "sleep 60", timeout: 0.1 }, "run.timed_out")).hint, /set background/);
assert.match((await refused("workspace_read", { path: ".env" }, "not_found")).hint, /--allow-secret/);
assert.match((await refused("workspace_exec", { comand: "ls" }, "request.invalid")).message, /nearest is "command"/);
await refused("workspace_exec", { command: ["ls"] }, "request.invalid");
const ls = { command: { argv: ["ls"] } };
await refused("sandbox_run", { request: { ...ls, policy: { allowed_hosts: ["example.org"] } } }, "policy.network_denied");
await refused("sandbox_run", { request: { ...ls, workspace: { path: ".." } } }, "policy.path_denied");
await refused("sandbox_run", { request: { ...ls, workspace: { path: ".", allow_secret_paths: [".env"] } } }, "policy.path_denied");
await refused("sandbox_run", { request: { ...ls, workspace: { path: ".aws" } } }, "policy.path_denied");

// A result is short, and the rest can be had.
const long = await ok("sandbox/run", { request: { command: { argv: ["seq", "-f", "%g€€", "20000"], stdin: null }, workspace: { path: "." } } });
assert.ok(long.truncated && long.stdout.length < 17000 && long.stdout.endsWith("\n20000€€\n"));
let whole = "";
for (let part = { next_offset: 0, truncated: true }; part.truncated; whole += part.stdout) {
  part = await ok("job_get", { job_id: long.job_id, stream: "stdout", offset: part.next_offset });
}
assert.equal(whole, Array.from({ length: 20000 }, (_, i) => `${i + 1}€€\n`).join(""));

// A long call reports progress, holds up no other, and is killed by a cancel.
const cancel = new AbortController();
let running;
const job_id = await new Promise((resolve) => {
  const onprogress = ({ message }) => message.endsWith(": begun") && resolve(message.split(":")[0]);
  running = call("workspace_exec", { command: "echo begun; sleep 200", timeout: 300 }, { signal: cancel.signal, onprogress });
});
assert.equal((await client.listTools()).tools.length, tools.length);
assert.equal((await ok("job_get", { job_id })).status, "running");
cancel.abort();
await assert.rejects(running);
await refused("job_get", { job_id, wait: true }, "run.cancelled");

const background = await ok("sandbox_run", { request: { command: { argv: ["sleep", "200"] } }, background: true });
assert.equal((await ok("job_cancel", { job_id: background.job_id })).status, "cancelled");

// A server runs in the background, and the user reaches it.
const serve = "echo page >/tmp/index.html; python3 -u -m http.server -b 127.0.0.1 -d /tmp 8000";
const server = await ok("workspace_exec", { command: serve, background: true });
for (let job = server; !job.stdout.includes("Serving"); job = await ok("job_get", { job_id: server.job_id, timeout: 0.05 })) {
  assert.equal(job.status, "running");
}
assert.equal(await (await fetch((await ok("workspace_publish", { port: 8000 })).url)).text(), "page\n");
assert.equal((await ok("job_cancel", { job_id: server.job_id })).status, "cancelled");

// An image comes as one, and without the structured content for which some clients would drop it.
const data = "UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA==";
await ok("workspace_exec", { command: `echo ${data} | base64 -d >/tmp/shot` });
const shot = await call("workspace_read", { path: "/tmp/shot" });
assert.deepEqual([shot.content[1], shot.structuredContent], [{ type: "image", mimeType: "image/webp", data }, undefined]);
await client.close();
