package api_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

// layers are those of docs/architecture.md, from the top. A package may import its
// own layer and those below it.
var layers = [][]string{
	{"cmd", "bench", "examples", "test", "tile/tiletest"},
	{"internal/app"},
	{"metrics"},
	{"engine"},
	{"internal/seam"},
	{"tile", "mlx5"},
	{"internal/datapath"},
	{"internal/backend"},
	{"internal/host"},
	{"internal/classify"},
	{"internal/wire"},
	{"internal/hw"},
	{"flow", "rss", "internal/undo"},
}

const modulePrefix = "github.com/millrace-io/millrace/"

func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(folders []string) bool {
		return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(pkg+"/", modulePrefix+folder+"/") })
	})
}

func goList(t *testing.T, args string) string {
	return testutil.Sh(t, fmt.Sprintf("cd '%s' && go list %s 2>/dev/null", testutil.Root(), args))
}

func TestImportsPointDown(t *testing.T) {
	checked := 0
	for line := range strings.Lines(goList(t, `-f '{{.ImportPath}} {{join .Imports " "}}' ./...`)) {
		fields := strings.Fields(line)
		pkg := fields[0]
		if layerOf(pkg) < 0 && !strings.HasPrefix(pkg, modulePrefix+"internal/testutil") {
			t.Errorf("%s is in no layer", pkg)
		}
		for _, imported := range fields[1:] {
			if layerOf(imported) < 0 {
				continue
			}
			checked++
			if layerOf(imported) < layerOf(pkg) {
				t.Errorf("%s imports %s, which is above it", pkg, imported)
			}
		}
	}
	if checked == 0 {
		t.Error("no import was found")
	}
}

func TestTheCommandLinksNoTestCode(t *testing.T) {
	for pkg := range strings.FieldsSeq(goList(t, "-deps ./cmd/millrace")) {
		if strings.HasPrefix(pkg, modulePrefix+"internal/testutil") || pkg == "testing" {
			t.Errorf("the command links %s", pkg)
		}
	}
}
