import "./loopback.js";

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { Sandbox, Template, waitForFile } from "e2b";

test("a template has its files, and has started", async (t) => {
  const template = Template({ fileContextPath: import.meta.dirname })
    .fromImage("debian:12")
    .copy("package.json", "copied.json")
    .setStartCmd("cp copied.json /tmp/copy; mv /tmp/copy /tmp/ready; sleep infinity", waitForFile("/tmp/ready"));
  await Template.build(template, "from-javascript");
  const sandbox = await Sandbox.create("from-javascript");
  t.after(() => sandbox.kill());
  assert.equal(await sandbox.files.read("/tmp/ready"), readFileSync(`${import.meta.dirname}/package.json`, "utf8"));
});
