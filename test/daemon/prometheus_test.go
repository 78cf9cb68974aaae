package daemon_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

const prometheusAddress = "127.0.0.1:9090"

func source(path string) string { return filepath.Join(testutil.Root(), path) }

func readSource(path string) string { return string(testutil.Must(os.ReadFile(source(path)))) }

func TestAlertRules(t *testing.T) {
	testutil.NeedTool(t, "promtool")
	testutil.Sh(t, "promtool test rules "+source("configs/prometheus/alerts_test.yml"))
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readSource("configs/prometheus/alerts.yml"), -1) {
		expect(t, readSource("configs/prometheus/alerts_test.yml"), "alertname: "+alert[1]+"$")
	}
}

// startWithEveryMetric starts a daemon whose outputs give it all of them.
func startWithEveryMetric(t *testing.T) *rig {
	return start(t, "receive_buffer = '64KiB'\ninterface = 'lo'\nbackend = 'socket'\n", flow(`a "b" \ ü`, "udp:9000", "verify", "count,sample=2,name=half", "json:/dev/null", "pcap:a.pcapng", "udp:127.0.0.1:9101+127.0.0.1:9102,bypass,probe=tcp:9464"))
}

func TestMetricsAreCleanAndDocumented(t *testing.T) {
	testutil.NeedTool(t, "promtool")
	if !testutil.Isolate(t) {
		return
	}
	r := startWithEveryMetric(t)
	_, body := get("http://" + metricsAddress + "/metrics")
	write(t, r.path("metrics"), body)
	if out := testutil.Sh(t, "promtool check metrics <"+r.path("metrics")); out != "" {
		t.Errorf("promtool says %s", out)
	}
	manual := readSource("docs/metrics.md")
	for _, m := range regexp.MustCompile(`# TYPE (millrace_\w+)|(?:reason|kind)="(\w+)"`).FindAllStringSubmatch(body, -1) {
		if !strings.Contains(manual, "`"+m[1]+m[2]+"`") {
			t.Errorf("docs/metrics.md lacks %s", m[1]+m[2])
		}
	}
	for _, name := range regexp.MustCompile(`millrace_\w+`).FindAllString(manual+readSource("configs/prometheus/alerts.yml"), -1) {
		if !strings.Contains(body, "# TYPE "+name+" ") && name != "millrace_card_matched_packets_total" { // which takes a card
			t.Errorf("the daemon has no %s", name)
		}
	}
}

// query returns the number of series that Prometheus answers with.
func query(expression string) int {
	var answer struct {
		Data struct{ Result []json.RawMessage }
	}
	_, body := get("http://" + prometheusAddress + "/api/v1/query?query=" + url.QueryEscape(expression))
	_ = json.Unmarshal([]byte(body), &answer) // it may not be up yet
	return len(answer.Data.Result)
}

func TestPrometheusAlertsOnOverloadAndFillsTheDashboard(t *testing.T) {
	testutil.NeedTool(t, "prometheus")
	if !testutil.Isolate(t) {
		return
	}
	r := startWithEveryMetric(t)
	write(t, r.path("prometheus.yml"), fmt.Sprintf(`
global: {scrape_interval: 500ms, evaluation_interval: 500ms}
rule_files: [%q]
scrape_configs: [{job_name: millrace, static_configs: [{targets: [%q]}]}]
`, source("configs/prometheus/alerts.yml"), metricsAddress))
	server := exec.Command("prometheus", "--config.file", r.path("prometheus.yml"), "--storage.tsdb.path", r.path("data"), "--log.level", "warn", "--web.listen-address", prometheusAddress)
	server.Stderr, server.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	testutil.Eventually(t, "three scrapes", func() bool { return query(`count_over_time(millrace_backend_info[1m]) >= 3`) == 1 })
	if query(`ALERTS{alertstate="firing"}`) != 0 {
		t.Error("an alert fires before any overload")
	}

	const flood = 20000
	r.signal(syscall.SIGSTOP)
	send(9000, flood)
	r.signal(syscall.SIGCONT)
	testutil.Eventually(t, "the alert", func() bool {
		return query(`ALERTS{alertname="MillraceDropping",alertstate="firing",reason="socket_buffer"}`) == 1
	})
	testutil.Eventually(t, "every packet to be accounted for", func() bool {
		return query(fmt.Sprint("sum(millrace_rx_delivered_total) + sum(millrace_rx_drops_total) == ", flood)) == 1
	})

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	text := strings.NewReplacer("$instance", ".+", "$__rate_interval", "1m").Replace(readSource("configs/grafana/dashboard.json"))
	if err := json.Unmarshal([]byte(text), &dashboard); err != nil {
		t.Fatal(err)
	}
	ran := 0
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			if ran++; query("("+target.Expr+") >= 0") == 0 { // which NaN is not
				t.Errorf("no data for %s", target.Expr)
			}
		}
	}
	if all := strings.Count(text, `"expr"`); ran != all || ran == 0 {
		t.Errorf("ran %d of %d queries", ran, all)
	}
	variable := regexp.MustCompile(`label_values\((\w+), (\w+)\)`).FindStringSubmatch(text)
	if query(variable[1]+"{"+variable[2]+`!=""}`) == 0 {
		t.Errorf("no data for %s", variable[0])
	}
	r.Stop()
}
