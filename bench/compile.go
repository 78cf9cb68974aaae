package main

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed c
var cSources embed.FS

// cacheDir holds built peers and DPDK's private headers between runs.
func cacheDir() (string, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(dir, "millrace-bench")
	return dir, os.MkdirAll(dir, 0o755)
}

// outputOf runs a program in dir. If it fails, the error holds its complaint.
func outputOf(dir, program string, args ...string) (string, error) {
	var complaint strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(complaint.String()))
	}
	return string(out), nil
}

// compile returns the program for c/NAME.c. It builds one only if the sources, the
// flags, the compiler or the processor are new to the cache.
func compile(name string, flags []string) (string, error) {
	if err := needTools("gcc"); err != nil {
		return "", err
	}
	args := slices.Concat([]string{"-O3", "c/" + name + ".c"}, flags, []string{"-march=native"})
	target, err1 := outputOf("", "gcc", "-march=native", "-Q", "--help=target", "--version")
	headers, err2 := fs.Glob(cSources, "c/*.h")
	dir, err3 := cacheDir()
	if err := errors.Join(err1, err2, err3); err != nil {
		return "", err
	}
	inputs := fmt.Append(nil, args, target)
	for _, file := range append(headers, "c/"+name+".c") {
		text, err := cSources.ReadFile(file)
		if err != nil {
			return "", err
		}
		inputs = append(inputs, text...)
	}
	program := filepath.Join(dir, fmt.Sprintf("%s-%.8x", name, sha256.Sum256(inputs)))
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}

	work, err := os.MkdirTemp(dir, "build")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	if err := os.CopyFS(work, cSources); err != nil {
		return "", err
	}
	if _, err := outputOf(work, "gcc", append(args, "-o", "peer")...); err != nil {
		return "", err
	}
	return program, os.Rename(filepath.Join(work, "peer"), program)
}
