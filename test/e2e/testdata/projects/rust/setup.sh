(
  mkdir -p "$REGISTRY"/{an/sw,answer-1.0.0/src}
  cd "$REGISTRY"
  echo 'pub const ANSWER: i32 = 42;' >answer-1.0.0/src/lib.rs
  printf '[package]\nname = "answer"\nversion = "1.0.0"\nedition = "2021"\n' >answer-1.0.0/Cargo.toml
  tar czf answer.crate answer-1.0.0
  printf '{"name": "answer", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%s"}\n' "$(sha256sum <answer.crate | cut -c-64)" >an/sw/answer
  printf '{"dl": "%s/{crate}.crate"}\n' "$URL" >config.json
)
# The cache is found only under the mirror's name.
printf '[source.crates-io]\nreplace-with = "mirror"\n[source.mirror]\nregistry = "sparse+%s/"\n' "$URL" >~/.cargo/config.toml
cargo fetch -q
