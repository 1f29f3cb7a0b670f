(
  mkdir "$REGISTRY/package"
  cd "$REGISTRY"
  echo 'module.exports = 42;' >package/index.js
  echo '{"name": "answer", "version": "1.0.0"}' >package/package.json
  tar czf answer.tgz package
)
printf 'registry=%s\naudit=false\nupdate-notifier=false\n' "$URL" >~/.npmrc
npm install --silent "$URL/answer.tgz"
