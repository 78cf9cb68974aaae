package main

import (
	"strings"
	"testing"
)

func TestShadowsComeInOneOrder(t *testing.T) {
	args := strings.Fields("check --overlap specific --flow udp:* --flow udp:9000 --flow udp:198.18.0.1:9000 --flow udp:198.18.0.1:9000,src=198.18.1.1")
	first := millrace(t, args...)
	if strings.Count(first.stdout, " shadows ") != 6 {
		t.Fatalf("%+v", first)
	}
	for range 20 {
		if again := millrace(t, args...); again.stdout != first.stdout {
			t.Fatalf("first\n%s\nthen\n%s", first.stdout, again.stdout)
		}
	}
}
