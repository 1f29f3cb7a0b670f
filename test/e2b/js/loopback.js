// With no address, the SDK would call E2B's cloud. So each test imports this first.
for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL"]) {
  if (!/^http:\/\/127\.0\.0\.1:\d+$/.test(process.env[name] ?? "")) {
    throw new Error(`${name} must be an address on the loopback; run make test-e2b`);
  }
}
