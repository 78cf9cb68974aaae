package daemon_test

import (
	"regexp"
	"testing"
)

func TestEveryFlagIsDocumented(t *testing.T) {
	manual := readSource("docs/configuration.md")
	_, help := millrace(t, "", "--help")
	commands := regexp.MustCompile(`(?m)^  ([a-z]+)  +[A-Z]`).FindAllStringSubmatch(help, -1)
	if len(commands) < 5 {
		t.Fatalf("found few commands in\n%s", help)
	}
	for _, command := range commands {
		_, help := millrace(t, "", command[1], "--help")
		for _, name := range append(regexp.MustCompile(`(?m)^ {6}(--[a-z-]+) `).FindAllStringSubmatch(help, -1), command) {
			if command[1] != "help" && !regexp.MustCompile("`"+name[1]+"[` ]").MatchString(manual) {
				t.Errorf("docs/configuration.md lacks %s, of millrace %s", name[1], command[1])
			}
		}
	}
}
