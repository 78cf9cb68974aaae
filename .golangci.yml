version: "2"
run:
  tests: true
linters:
  default: standard
  enable: [bodyclose, copyloopvar, misspell, nolintlint, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    errcheck:
      exclude-functions: [crypto/rand.Read]
    staticcheck:
      checks: [all, -ST1020, -QF1008]
formatters:
  enable: [gofmt]
