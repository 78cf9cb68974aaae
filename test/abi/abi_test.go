// Package abi holds one test: it has the C compiler compare every size,
// offset and constant in the project's abi*.go files with the system's headers.
package abi

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

const userHeaders = `
#include <stddef.h>
#include <infiniband/mlx5dv.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_ioctl_cmds.h>
`

const kernelHeaders = `
#include <linux/mlx5/driver.h>
#include <linux/mlx5/doorbell.h>
#include <linux/mlx5/qp.h>
`

// assertions are C statements, for the user-space and the kernel's headers.
type assertions struct {
	t            *testing.T
	user, kernel []string
}

func (a *assertions) add(name, cExpression string, goValue string) {
	list := &a.user
	if rest, ok := strings.CutPrefix(cExpression, "kernel: "); ok {
		list, cExpression = &a.kernel, rest
	}
	*list = append(*list, fmt.Sprintf("_Static_assert((unsigned int)(%s) == %sU, %q);", cExpression, goValue, name))
}

func collect(t *testing.T) *assertions {
	a := &assertions{t: t}
	files := map[string][]string{}
	err := filepath.WalkDir("../../internal", func(path string, _ fs.DirEntry, err error) error {
		if match, _ := filepath.Match("abi*.go", filepath.Base(path)); match && !strings.HasSuffix(path, "_test.go") {
			files[filepath.Dir(path)] = append(files[filepath.Dir(path)], path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, paths := range files {
		a.addPackage(paths)
	}
	return a
}

func (a *assertions) addPackage(paths []string) {
	positions := token.NewFileSet()
	var files []*ast.File
	comments := map[token.Position]string{}
	lineOf := func(p token.Pos) token.Position {
		at := positions.Position(p)
		return token.Position{Filename: at.Filename, Line: at.Line}
	}
	for _, path := range paths {
		f, err := parser.ParseFile(positions, path, nil, parser.ParseComments)
		if err != nil {
			a.t.Fatal(err)
		}
		files = append(files, f)
		for _, group := range f.Comments {
			comments[lineOf(group.Pos())] = strings.TrimPrefix(group.List[0].Text, "// ")
		}
	}
	pkg, err := new(types.Config).Check("abi", positions, files, nil)
	if err != nil {
		a.t.Fatal(err)
	}
	cName := func(o types.Object) string { return comments[lineOf(o.Pos())] }
	for _, name := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(name)
		if cName(object) == "" {
			a.t.Errorf("%v: %s has no comment that names it in C", positions.Position(object.Pos()), name)
		} else if c, ok := object.(*types.Const); ok {
			a.add(name, cName(c), c.Val().ExactString())
		} else {
			a.addStruct(object, cName)
		}
	}
}

var wordStart = regexp.MustCompile(`([a-z0-9])([A-Z])|([A-Z])([A-Z][a-z])`)

func (a *assertions) addStruct(object types.Object, cName func(types.Object) string) {
	s := object.Type().Underlying().(*types.Struct)
	tag, inKernel := strings.CutPrefix(cName(object), "kernel: ")
	cType, where := "struct "+tag, map[bool]string{true: "kernel: "}[inKernel]
	var fields []*types.Var
	for f := range s.Fields() {
		fields = append(fields, f)
	}
	for _, arch := range []string{"amd64", "arm64"} {
		sizes := types.SizesFor("gc", arch)
		a.add(object.Name(), where+"sizeof("+cType+")", fmt.Sprint(sizes.Sizeof(s)))
		for i, offset := range sizes.Offsetsof(fields) {
			f, member := fields[i], cName(fields[i])
			if f.Name() == "_" {
				continue
			}
			if member == "" {
				member = strings.ToLower(wordStart.ReplaceAllString(f.Name(), "${1}${3}_${2}${4}"))
			}
			name := object.Name() + "." + f.Name()
			a.add(name, where+fmt.Sprintf("offsetof(%s, %s)", cType, member), fmt.Sprint(offset))
			a.add(name, where+fmt.Sprintf("sizeof(((%s *)0)->%s)", cType, member), fmt.Sprint(sizes.Sizeof(f.Type())))
		}
	}
}

func compile(t *testing.T, headers string, statements []string, flags ...string) {
	run := func(statements []string) ([]byte, error) {
		cc := exec.Command("gcc", append(flags, "-fsyntax-only", "-w", "-x", "c", "-")...)
		cc.Stdin = strings.NewReader(headers + strings.Join(statements, "\n"))
		return cc.CombinedOutput()
	}
	if out, err := run(statements); err != nil || len(statements) == 0 {
		t.Fatalf("%d checks: %v\n%s", len(statements), err, out)
	}
	if _, err := run([]string{`_Static_assert(sizeof(struct mlx5_cqe64) == 63, "");`}); err == nil {
		t.Fatal("the compiler accepted a wrong size")
	}
	t.Logf("%d checks hold", len(statements))
}

func TestAgainstUserHeaders(t *testing.T) {
	testutil.NeedTool(t, "gcc")
	testutil.NeedFile(t, "/usr/include/infiniband/mlx5dv.h", "install libibverbs-dev")
	compile(t, userHeaders, collect(t).user)
}

func TestAgainstKernelHeaders(t *testing.T) {
	testutil.NeedTool(t, "gcc")
	generated := testutil.NeedFile(t, "/usr/src/linux-headers-*-amd64", "install linux-headers-amd64")
	common := strings.TrimSuffix(generated, "amd64") + "common"
	flags := []string{"-nostdinc", "-D__KERNEL__", "-DKBUILD_MODNAME=\"abi\"", "-std=gnu11", "-mfentry", "-DCC_USING_FENTRY"}
	for _, dir := range []string{
		common + "/arch/x86/include", generated + "/arch/x86/include/generated", common + "/include", generated + "/include",
		common + "/arch/x86/include/uapi", generated + "/arch/x86/include/generated/uapi", common + "/include/uapi", generated + "/include/generated/uapi",
	} {
		flags = append(flags, "-I"+dir)
	}
	flags = append(flags, "-include", "linux/kconfig.h", "-include", "linux/compiler_types.h")
	compile(t, kernelHeaders, collect(t).kernel, flags...)
}
