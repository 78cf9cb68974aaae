package selftest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
)

// A Status is how a check ended.
type Status string

// The statuses.
const (
	Pass     Status = "pass"
	Fail     Status = "fail"
	Observed Status = "observed" // the driver works with either answer
	Untried  Status = "untried"
)

// A Result is the end of one check.
type Result struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
}

// A Report holds no address, host name or serial number.
type Report struct {
	Version   string            `json:"version"`
	Build     string            `json:"build"`
	Kernel    string            `json:"kernel"`
	Device    string            `json:"device"`
	Part      string            `json:"part"`
	Board     string            `json:"board,omitempty"`
	Firmware  string            `json:"firmware"`
	MTU       int               `json:"mtu"`
	Simulated bool              `json:"simulated"`
	Features  map[string]string `json:"features"`
	Warnings  []string          `json:"warnings,omitempty"`
	Results   []Result          `json:"results"`
	// Stopped says why the checks after the last result were not made.
	Stopped string `json:"stopped,omitempty"`
}

func (r *Report) with(status Status) []Result {
	return slices.DeleteFunc(slices.Clone(r.Results), func(result Result) bool { return result.Status != status })
}

// Err is nil if the run reached its end and no check failed.
func (r *Report) Err() error {
	var names []string
	for _, result := range r.with(Fail) {
		names = append(names, result.Name)
	}
	switch {
	case len(names) > 0:
		return fmt.Errorf("the self-test failed: %s", strings.Join(names, ", "))
	case r.Stopped != "":
		return fmt.Errorf("the self-test stopped early: %s", r.Stopped)
	}
	return nil
}

func (r *Report) String() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "millrace %s selftest, %s, Linux %s\n", r.Version, r.Build, r.Kernel)
	fmt.Fprintf(w, "%s: part %s, board %q, firmware %s, MTU %d\n", r.Device, r.Part, r.Board, r.Firmware, r.MTU)
	if r.Simulated {
		fmt.Fprintln(w, "This card is SIMULATED. Nothing below is evidence about hardware.")
	}
	fmt.Fprintln(w, "\nFeatures with the default options")
	for _, name := range slices.Sorted(maps.Keys(r.Features)) {
		fmt.Fprintf(w, "  %s\t%s\n", name, r.Features[name])
	}
	for _, warning := range r.Warnings {
		fmt.Fprintf(w, "  warning: %s\n", warning)
	}
	for _, section := range []struct {
		status Status
		title  string
	}{{Fail, "FAILED"}, {Pass, "Passed"}, {Observed, "Observed (the driver works with either answer)"}, {Untried, "Not tried"}} {
		for i, result := range r.with(section.status) {
			if i == 0 {
				fmt.Fprintf(w, "\n%s\n", section.title)
			}
			fmt.Fprintf(w, "  %s\t%s\n", result.Name, strings.ReplaceAll(result.Detail, "\n", "; "))
		}
	}
	if r.Stopped != "" {
		fmt.Fprintf(w, "\nStopped early: %s.\n", r.Stopped)
	}
	fmt.Fprintf(w, "\n%d passed, %d failed, %d observed, %d not tried\n", len(r.with(Pass)), len(r.with(Fail)), len(r.with(Observed)), len(r.with(Untried)))
	w.Flush()
	return text.String()
}
