version: "2"

linters:
  default: standard
  disable:
    - govet # `make lint` runs it itself
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - exhaustive
    - gocognit
    - gocritic
    - gosec
    - intrange
    - misspell
    - modernize
    - nilerr
    - nilnil
    - nolintlint
    - revive
    - rowserrcheck
    - sqlclosecheck
    - thelper
    - unconvert
    - unparam
    - usetesting
  settings:
    errcheck:
      exclude-functions:
        # Closing what was only read. A written file's Close is checked where it is called.
        - golang.org/x/sys/unix.Close
    exhaustive:
      default-signifies-exhaustive: true
      ignore-enum-types: wire\.Type # a frame of any other type is refused after the switch
    gocognit:
      min-complexity: 30
    gosec:
      excludes:
        - G103 # unsafe: system calls need it
        - G104 # errcheck's job
        - G115 # integer conversions at system calls
        - G204 # running programs is the product
        - G301 # these three are file modes, which are chosen one by one
        - G302
        - G306
        - G304 # paths in variables
        - G404 # math/rand, where nothing is secret
    thelper:
      tb: {name: false}
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/agent-runner/agent-runner]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
