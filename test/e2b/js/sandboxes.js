import "./loopback.js";

import assert from "node:assert/strict";
import { test } from "node:test";

import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { CommandExitError, FileNotFoundError, Sandbox } from "e2b";

async function create(t, options, kind = Sandbox) {
  const sandbox = await kind.create(options);
  t.after(() => sandbox.kill());
  return sandbox;
}

test("a sandbox is listed, paused, forked and killed", async (t) => {
  const sandbox = await create(t, { metadata: { for: "a&b c" } });
  await sandbox.files.write("state", "kept");
  const found = await Sandbox.list({ query: { metadata: { for: "a&b c" } } }).nextItems();
  assert.deepEqual(found.map((info) => info.sandboxId), [sandbox.sandboxId]);
  await sandbox.pause();
  assert.equal(await sandbox.isRunning(), false);
  await Sandbox.connect(sandbox.sandboxId);
  assert.equal((await sandbox.getMetrics()).length, 1);
  const [child] = await sandbox.fork();
  const restored = await Sandbox.create((await sandbox.createSnapshot()).snapshotId);
  for (const copy of [child, restored]) {
    assert.equal(await copy.files.read("state"), "kept");
    await copy.kill();
    assert.equal(await copy.isRunning(), false);
  }
});

test("commands have streams, input and a status", async (t) => {
  const { commands } = await create(t, { envs: { WORD: "né" } });
  await assert.rejects(commands.run("echo $WORD; pwd >&2; exit 3"), (error) => {
    assert.ok(error instanceof CommandExitError);
    assert.deepEqual([error.stdout, error.stderr, error.exitCode], ["né\n", "/home/user\n", 3]);
    return true;
  });
  const counter = await commands.run("wc -c", { background: true, stdin: true });
  assert.deepEqual((await commands.list()).map((each) => each.pid), [counter.pid]);
  await commands.sendStdin(counter.pid, "four");
  await commands.closeStdin(counter.pid);
  assert.equal((await counter.wait()).stdout, "4\n");
});

test("a terminal has a size", async (t) => {
  const { pty } = await create(t);
  const shown = [];
  const terminal = await pty.create({ rows: 24, cols: 80, onData: (data) => shown.push(data) });
  await pty.resize(terminal.pid, { rows: 31, cols: 97 });
  await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(shown).toString(), /31 97\r\n/);
});

test("files are written, watched and fetched by a signed URL", async (t) => {
  const sandbox = await create(t);
  const { files } = sandbox;
  const bytes = Uint8Array.from({ length: 1 << 20 }, (_, i) => i % 251);
  const seen = Promise.withResolvers();
  await files.makeDir("dir");
  const watch = await files.watchDir("dir", (event) => event.name === "é.bin" && seen.resolve(event.type));
  await files.write("dir/é.bin", bytes.buffer);
  assert.equal(await seen.promise, "create");
  await watch.stop();
  assert.deepEqual((await files.list("dir")).map((entry) => [entry.name, entry.size]), [["é.bin", bytes.length]]);
  const response = await fetch(await sandbox.downloadUrl("dir/é.bin"));
  assert.deepEqual(new Uint8Array(await response.arrayBuffer()), bytes);
  await files.remove("dir");
  await assert.rejects(files.read("dir/é.bin"), FileNotFoundError);
});

test("what is not supported is refused by name", async () => {
  await assert.rejects(Sandbox.create({ network: { maskRequestHost: "example.test" } }), /maskRequestHost is not supported/);
});

test("the interpreter keeps its state", async (t) => {
  const sandbox = await create(t, {}, Interpreter);
  await sandbox.runCode("n = 6");
  assert.equal((await sandbox.runCode("n * 7")).text, "42");
  assert.equal((await sandbox.runCode("n / 0")).error.name, "ZeroDivisionError");
});
