version: "2"
run:
  tests: true
linters:
  default: standard
  enable: [bodyclose, copyloopvar, misspell, nolintlint, unconvert]
  exclusions:
    presets: [std-error-handling]
    rules:
      # Package seam reaches these embedded fields through an interface.
      - {linters: [unused], text: "(config|engine)Seam is unused"}
  settings:
    errcheck:
      exclude-functions: [crypto/rand.Read]
    staticcheck:
      checks: [all, -ST1020, -QF1008]
formatters:
  enable: [gofmt]
