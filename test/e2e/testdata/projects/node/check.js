const assert = require("node:assert");

assert.strictEqual(require("./calc.js").add(40, 2), require("answer"), "wrong sum");
assert.match(process.execPath, /\.nvm/);
