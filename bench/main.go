// Bench measures millrace's cost for each packet beside a peer's. Start it with
// bench/run.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

var benchmarks = slices.Concat(
	receiveBenchmarks,
	ruleBenchmarks,
	sendBenchmarks,
	forwardBenchmarks,
	crossCoreBenchmarks,
	[]benchmark{{"memory", false, memory}},
	networkBenchmarks,
	memifBenchmarks,
	recordBenchmarks,
	brokerBenchmarks,
	changeBenchmarks,
)

func main() {
	var s session
	flag.BoolVar(&s.quick, "quick", false, "run only the main rows, briefly")
	flag.BoolVar(&s.isolated, "isolated", false, "set by bench/run: this network namespace is the benchmark's own")
	jsonFile := flag.String("json", "", "also write the results to this `file`")
	chartFile := flag.String("chart", "", "also draw the main rows in this SVG `file`")
	tableFile := flag.String("table", "", "also replace the figures in this Markdown `file`'s table")
	only := flag.String("only", "", "run only the benchmarks with these `names`, joined by commas")
	fetch := flag.Bool("fetch", false, "set by bench/run: only get DPDK's private headers, which needs the network")
	flag.Parse()
	if *fetch {
		if err := fetchDPDK(); err != nil {
			fmt.Fprintln(os.Stderr, "bench: the rows against DPDK's mlx5 driver cannot run:", err)
		}
		return
	}
	s.dir = filepath.Dir(os.Args[0])
	s.millrace = filepath.Join(s.dir, "millrace")
	if err := run(&s, *only, *jsonFile, *chartFile, *tableFile); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func choose(s *session, only string) (chosen []benchmark, err error) {
	if only == "" {
		return slices.DeleteFunc(benchmarks, func(b benchmark) bool { return s.quick && !b.quick }), nil
	}
	for name := range strings.SplitSeq(only, ",") {
		i := slices.IndexFunc(benchmarks, func(b benchmark) bool { return b.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no benchmark is named %q; docs/performance.md lists them", name)
		}
		chosen = append(chosen, benchmarks[i])
	}
	return chosen, nil
}

// run fails for a benchmark that breaks, not for one that misses its target.
func run(s *session, only, jsonFile, chartFile, tableFile string) error {
	chosen, err := choose(s, only)
	if err != nil {
		return err
	}
	fmt.Println("CPU cost on this machine. No card takes part: the mlx5 rows leave out DMA and PCIe.")
	fmt.Printf("\n%-22s %10s %10s %-10s %6s  %s\n", "name", "ours", "peer", "unit", "ratio", "target")
	results := map[string]result{}
	var errs []error
	for _, b := range chosen {
		r, err := b.run(s)
		if errors.As(err, new(skipped)) && os.Getenv("CI") != "true" {
			fmt.Printf("%-22s skipped: %v\n", b.name, err)
		} else if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", b.name, err))
		} else {
			results[b.name] = r
			fmt.Printf("%-22s %10.2f %10.2f %-10s %6.2f  %-12s %s\n", b.name, r.Ours, r.Peer, r.Unit, r.Ratio, r.verdict(), r.Note)
		}
	}
	if jsonFile != "" {
		text, err := json.MarshalIndent(results, "", "  ")
		errs = append(errs, err, os.WriteFile(jsonFile, append(text, '\n'), 0o644))
	}
	if chartFile != "" {
		errs = append(errs, os.WriteFile(chartFile, chart(chosen, results), 0o644))
	}
	if tableFile != "" {
		errs = append(errs, updateTable(tableFile, results))
	}
	return errors.Join(errs...)
}

func (r result) verdict() string {
	switch {
	case r.Limit == 0:
		return "-"
	case r.Ratio <= r.Limit:
		return fmt.Sprintf("%.2f met", r.Limit)
	}
	return fmt.Sprintf("%.2f MISSED", r.Limit)
}
