package api_test

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

const module = "github.com/millrace-io/millrace/"

// newImporter reads the compiler's descriptions of the public packages.
func newImporter(t *testing.T) types.Importer {
	files := map[string]string{}
	for line := range strings.Lines(run(t, "go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "./cmd/millrace", "./tile/tiletest")) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		files[path] = file
	}
	return importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
}

func goAPI(t *testing.T) (lines []string) {
	packages := newImporter(t)
	for _, pkg := range []string{"engine", "tile", "tile/tiletest", "flow", "rss", "mlx5", "metrics"} {
		scope := testutil.Must(packages.Import(module + pkg)).Scope()
		for _, name := range scope.Names() {
			if object := scope.Lookup(name); object.Exported() {
				for _, fact := range describe(object) {
					lines = append(lines, pkg+"."+name+fact)
				}
			}
		}
	}
	for _, line := range lines {
		if strings.Contains(line, "internal/") {
			t.Errorf("an internal type shows in %s", line)
		}
	}
	return lines
}

func describe(object types.Object) (facts []string) {
	typ := object.Type()
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf(" const %s = %s", text(typ), object.Val().ExactString())}
	case *types.Var:
		return []string{" var " + text(typ)}
	case *types.Func:
		return []string{" " + text(typ)}
	}
	if alias, ok := typ.(*types.Alias); ok {
		return []string{" type = " + text(alias.Rhs())}
	}
	if s, ok := typ.Underlying().(*types.Struct); ok {
		facts = append(facts, " type struct")
		for f := range s.Fields() {
			if f.Exported() {
				facts = append(facts, fmt.Sprintf(".%s field %s", f.Name(), text(f.Type())))
			}
		}
	} else {
		facts = append(facts, " type "+text(typ.Underlying())) // an interface is one line, as a new method breaks it
	}
	if _, isStruct := typ.Underlying().(*types.Struct); isStruct && types.Comparable(typ) {
		facts = append(facts, " is comparable")
	}
	for receiver, of := range map[string]types.Type{"value": typ, "pointer": types.NewPointer(typ)} {
		for m := range types.NewMethodSet(of).Methods() {
			if m.Obj().Exported() {
				facts = append(facts, fmt.Sprintf(".%s %s method %s", m.Obj().Name(), receiver, text(m.Type())))
			}
		}
	}
	return facts
}

// text leaves out the names of a function's parameters, which may change.
func text(typ types.Type) string {
	if s, ok := typ.(*types.Signature); ok {
		unnamed := func(tuple *types.Tuple) *types.Tuple {
			var list []*types.Var
			for v := range tuple.Variables() {
				list = append(list, types.NewParam(token.NoPos, nil, "", v.Type()))
			}
			return types.NewTuple(list...)
		}
		typ = types.NewSignatureType(nil, nil, nil, unnamed(s.Params()), unnamed(s.Results()), s.Variadic())
	}
	return types.TypeString(typ, func(p *types.Package) string { return strings.TrimPrefix(p.Path(), module) })
}

// reportKeys lists the keys of each type that a command's file gives to
// writeSummary, writeReport or a JSON encoder. A run would omit the optional ones.
func reportKeys(t *testing.T) (lines []string) {
	positions, info := token.NewFileSet(), &types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
	var files []*ast.File
	for _, name := range strings.Fields(run(t, "go", "list", "-f", `{{join .GoFiles " "}}`, "./cmd/millrace")) {
		files = append(files, testutil.Must(parser.ParseFile(positions, filepath.Join(testutil.Root(), "cmd/millrace", name), nil, 0)))
	}
	testutil.Must((&types.Config{Importer: newImporter(t)}).Check("main", positions, files, info))
	for expr := range info.Types {
		if call, ok := expr.(*ast.CallExpr); ok {
			name, command := types.ExprString(call.Fun), strings.TrimSuffix(filepath.Base(positions.Position(call.Pos()).Filename), ".go")
			// The encoder in report.go is writeReport's own.
			if name == "writeSummary" || name == "a.writeReport" || strings.HasSuffix(name, ".Encode") && command != "report" {
				lines = append(lines, keysOf(command+" ", info.TypeOf(call.Args[len(call.Args)-1]), 0)...)
			}
		}
	}
	return lines
}

func keysOf(path string, typ types.Type, depth int) (lines []string) {
	if marshaler, _, _ := types.LookupFieldOrMethod(typ, true, nil, "MarshalText"); marshaler != nil {
		return []string{path + " string"}
	}
	switch typ := typ.Underlying().(type) {
	case *types.Pointer:
		return keysOf(path, typ.Elem(), depth)
	case *types.Slice:
		return keysOf(path+"[]", typ.Elem(), depth)
	case *types.Map:
		if depth >= 2 && strings.HasSuffix(path, ".parts") { // a pool's parts are of its own type
			return nil
		}
		return keysOf(path+".*", typ.Elem(), depth+1)
	case *types.Struct:
		for i := range typ.NumFields() {
			f := typ.Field(i)
			switch key, _, _ := strings.Cut(reflect.StructTag(typ.Tag(i)).Get("json"), ","); {
			case key == "" && f.Embedded():
				lines = append(lines, keysOf(path, f.Type(), depth)...)
			case key != "-" && f.Exported():
				lines = append(lines, keysOf(path+"."+cmp.Or(key, f.Name()), f.Type(), depth)...)
			}
		}
		return lines
	case *types.Basic:
		if typ.Info()&types.IsNumeric != 0 {
			return []string{path + " number"}
		}
	}
	return []string{path + " " + text(typ.Underlying())}
}
