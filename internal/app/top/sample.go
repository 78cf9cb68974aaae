package top

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

const maxScrape = 32 << 20

// client takes no proxy from the environment: the daemon is usually on this host.
var client = http.Client{Timeout: 3 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}

// A sample is a daemon's metrics at one time, by name without "millrace_".
type sample struct {
	time    time.Time
	metrics map[string][]*dto.Metric
}

func scrape(ctx context.Context, address string) (*sample, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if failed := new(url.Error); errors.As(err, &failed) {
		return nil, failed.Err
	} else if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("/metrics answers with status %d", response.StatusCode)
	}
	return parse(io.LimitReader(response.Body, maxScrape), time.Now())
}

func parse(r io.Reader, now time.Time) (*sample, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(r)
	if err != nil || families["millrace_backend_info"] == nil {
		return nil, errors.New("what answers is not millrace")
	}
	s := &sample{now, map[string][]*dto.Metric{}}
	for name, family := range families {
		s.metrics[strings.TrimPrefix(name, "millrace_")] = family.Metric
	}
	return s, nil
}

// by sums a metric's series by one label; by "" it sums them all.
func (s *sample) by(name, labelName string) map[string]float64 {
	sums := map[string]float64{}
	for _, m := range s.metrics[name] {
		sums[label(m, labelName)] += m.GetCounter().GetValue() + m.GetGauge().GetValue()
	}
	return sums
}

func (s *sample) total(name string) float64 { return s.by(name, "")[""] }

func label(m *dto.Metric, name string) string {
	for _, pair := range m.Label {
		if pair.GetName() == name {
			return pair.GetValue()
		}
	}
	return ""
}

// A period is the time between two samples.
type period struct {
	before, now *sample
	restarted   bool
}

func between(before, now *sample) period {
	const start = "process_start_time_seconds"
	if now.total(start) != before.total(start) || now.total("rx_packets_total") < before.total("rx_packets_total") {
		return period{&sample{time: before.time}, now, true}
	}
	return period{before, now, false}
}

// rates returns a counter's growth a second, by a label.
func (p period) rates(name, labelName string) map[string]float64 {
	rates, before := p.now.by(name, labelName), p.before.by(name, labelName)
	for key := range rates {
		rates[key] = max(rates[key]-before[key], 0) / p.now.time.Sub(p.before.time).Seconds()
	}
	return rates
}

// only keeps one metric, and of it the series whose label has a value.
func (p period) only(name, labelName, value string) period {
	filter := func(s *sample) *sample {
		kept := slices.DeleteFunc(slices.Clone(s.metrics[name]), func(m *dto.Metric) bool { return label(m, labelName) != value })
		return &sample{s.time, map[string][]*dto.Metric{name: kept}}
	}
	return period{filter(p.before), filter(p.now), p.restarted}
}

func (p period) rate(name string) float64 { return p.rates(name, "")[""] }

// imbalance is the busiest tile's rate over the mean: 1 is even.
func (p period) imbalance() float64 {
	rates := p.rates("rx_packets_total", "tile")
	var most, sum float64
	for _, rate := range rates {
		most, sum = max(most, rate), sum+rate
	}
	if sum == 0 {
		return 1
	}
	return most * float64(len(rates)) / sum
}
