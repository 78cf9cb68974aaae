package main

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/millrace-io/millrace/test/vm/nic"
)

//go:embed guest/card
var cardScript []byte

// prepareControls fills the shared folder, which an earlier run may have used.
func prepareControls(share string) error {
	requests := filepath.Join(share, "control")
	return errors.Join(
		os.RemoveAll(requests),
		os.Mkdir(requests, 0o755),
		os.WriteFile(filepath.Join(share, "card"), cardScript, 0o755),
		os.WriteFile(filepath.Join(share, "link"), []byte("up\n"), 0o644),
	)
}

// serveControls follows the link file, and answers each control/NAME.ask with
// NAME.ok or NAME.error. A file for each request lets both sides ask at once.
func serveControls(share string, card *nic.Device) {
	link, requests := filepath.Join(share, "link"), filepath.Join(share, "control")
	for range time.Tick(20 * time.Millisecond) {
		text, _ := os.ReadFile(link)
		if word := strings.TrimSpace(string(text)); word == "up" || word == "down" {
			card.SetLink(word == "up")
		}
		entries, _ := os.ReadDir(requests)
		for _, e := range entries {
			if name, ok := strings.CutSuffix(e.Name(), ".ask"); ok {
				if err := serveRequest(filepath.Join(requests, name), link, card); err != nil {
					fmt.Fprintln(os.Stderr, "vm:", err)
				}
			}
		}
	}
}

func serveRequest(name, link string, card *nic.Device) error {
	text, err := os.ReadFile(name + ".ask")
	if err != nil {
		return err
	}
	answer, suffix := "", ".ok"
	if words := strings.Fields(string(text)); len(words) == 2 && words[0] == "link" && (words[1] == "up" || words[1] == "down") {
		err = os.WriteFile(link, []byte(words[1]+"\n"), 0o644)
		card.SetLink(words[1] == "up")
	} else {
		answer, err = card.Control(words)
	}
	if err != nil {
		answer, suffix = err.Error()+"\n", ".error"
	}
	if err := os.WriteFile(name+".ask", []byte(answer), 0o644); err != nil {
		return err
	}
	return os.Rename(name+".ask", name+suffix)
}
