(
  module=example.org/answer
  mkdir -p "$REGISTRY/$module/@v" "$REGISTRY/source/$module@v1.0.0"
  cd "$REGISTRY/source"
  printf 'package answer\n\nconst Answer = 42\n' >"$module@v1.0.0/answer.go"
  echo "module $module" | tee "$module@v1.0.0/go.mod" >"../$module/@v/v1.0.0.mod"
  echo '{"Version": "v1.0.0"}' >"../$module/@v/v1.0.0.info"
  python3 -c 'import sys, zipfile
with zipfile.ZipFile(sys.argv[1], "w") as archive:
    for name in sys.argv[2:]: archive.write(name)' "../$module/@v/v1.0.0.zip" "$module@v1.0.0"/*
)
go env -w GOPROXY="$URL" GOSUMDB=off GOTOOLCHAIN=local CGO_ENABLED=0
go mod tidy
