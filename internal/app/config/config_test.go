package config

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil"
)

const oneFlow = "[[flow]]\nrule = \"udp:9000\"\n"

var everyKey = `version = 1
interface = "eth7"
interfaces = ["eth8", "eth9"]
backend = "afxdp"
tiles = 3
cpus = [1, "4-5"]
ring_size = 0x400
send_ring_size = 2_048
receive_buffer = "64 MiB"
gro = true
spin = "50µs"
always_spin = true
in_order = true
checksums = "Ignore"
promiscuous = true
rss_key = "` + strings.Repeat("6d5a", 20) + `"
metrics = 9464
pprof = true
overlap = "specific"
control = "/run/m"
max_sources = 0
user = "1000:1000"
xdp = { mode = "copy", busy_poll = true }
[mlx5]
multi_packet = false
checksum_offload = false
relaxed_ordering = false
devx = false
vector = false
flow_counters = false
end_padding = false
raw_clock = true
receive_queues = 2
inline_send = true
cqe_compression = true
striding_rq = true
[[flow]]
name = "föö"
rule = "udp:9000"
outputs = ["json", "count"]
[[flow]]
rule = "gre"
outputs = "json"
`

func load(t *testing.T, text string, flags Flags) (daemon.Config, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	if err := os.WriteFile("m.toml", []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load("m.toml", flags)
}

func mustLoad(t *testing.T, text string, flags Flags) daemon.Config {
	t.Helper()
	cfg, err := load(t, text, flags)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func TestInlineSendCanBeTurnedOff(t *testing.T) {
	if o := mustLoad(t, "[mlx5]\ninline_send = false\n"+oneFlow, Flags{}).Engine.MLX5; o.InlineSend || !o.NoInlineSend {
		t.Errorf("got %+v", o)
	}
}

func TestEveryKeyIsRead(t *testing.T) {
	cfg := mustLoad(t, everyKey, Flags{})
	e := cfg.Engine
	got := fmt.Sprintln(cfg.Interfaces(), e.Backend, e.Tiles, e.CPUs, e.RingSize, e.SendRingSize, e.ReceiveBuffer, e.Spin, e.XDP.Mode, cfg.Metrics, cfg.User.Name)
	if want := fmt.Sprintln("[eth7 eth8 eth9] afxdp 3 [1 4 5] 1024 2048", 64<<20, 50*time.Microsecond, "copy 127.0.0.1:9464 1000:1000"); got != want {
		t.Errorf("got %swant %s", got, want)
	}
	if got, want := fmt.Sprint(cfg.Flows), "[{föö udp:9000 [] [json count]} {gre gre [] [json]}]"; got != want {
		t.Errorf("got flows %s, want %s", got, want)
	}
	manual, err := os.ReadFile(filepath.Join(testutil.Root(), "docs", "configuration.md"))
	changed := NeedRestart(mustLoad(t, oneFlow, Flags{}), cfg)
	if e.Overlap != engine.OverlapSpecific || slices.Contains(changed, "overlap") {
		t.Errorf("overlap is %q, and a restart is needed for %v", e.Overlap, changed)
	}
	for _, k := range keys {
		if !slices.Contains(changed, k.name) && k.name != "overlap" {
			t.Errorf("%s changed nothing", k.name)
		}
		if !strings.Contains(string(manual), "| `"+k.name+"` |") {
			t.Errorf("docs/configuration.md lacks %s (%v)", k.name, err)
		}
	}
}

func TestEditorsChangeNothing(t *testing.T) {
	wide := func(text string, order binary.AppendByteOrder) string {
		var b []byte
		for _, unit := range utf16.Encode([]rune(text)) {
			b = order.AppendUint16(b, unit)
		}
		return string(b)
	}
	want, crlf := mustLoad(t, everyKey, Flags{}), strings.ReplaceAll(everyKey, "\n", "\r\n")
	for name, text := range map[string]string{
		"BOM and CRLF": "\ufeff" + crlf, "CR": strings.ReplaceAll(everyKey, "\n", "\r"),
		"UTF-16LE": wide("\ufeff"+crlf, binary.LittleEndian), "UTF-16BE": wide("\ufeff"+crlf, binary.BigEndian), "UTF-16 without a BOM": wide(crlf, binary.LittleEndian),
	} {
		if got, err := load(t, text, Flags{}); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestErrorsNameLineKeyAndFix(t *testing.T) {
	for text, want := range map[string]string{
		"\ntile = 2\n" + oneFlow:       `:2: tile: unknown key; the nearest is "tiles"$`,
		"ring-size = 64\n":             `:1: ring-size: .* "ring_size"$`,
		"busy_poll = true\n":           `:1: busy_poll: .* "busy_poll", under \[xdp\]$`,
		"[xpd]\nmode = 'copy'\n":       `:1: xpd: .* "xdp"$`,
		"[[flows]]\nrule = 'udp:1'\n":  `:1: flows: .* "flow"$`,
		"[flow]\nrule = 'udp:1'\n":     `:1: flow: .* double brackets$`,
		oneFlow + "output = 'json'\n":  `:3: flow.output: .* "outputs", under`,
		oneFlow + "tiles = 2\n":        `:3: flow.tiles: .* top of the file`,
		"\"\\u001b[2J\" = 1\n":         `:1: "\\x1b\[2J": unknown key`,
		"backend = 'af_xdp'\n":         `:1: backend: .* nearest is "afxdp"$`,
		"new = 1\nversion = 2\n":       `:2: version: .* version 1, not 2; upgrade it$`,
		"tiles = '2'\n":                `:1: tiles: want a whole number`,
		"tiles = 0\n":                  `:1: tiles: 0 must be at least 1`,
		"tiles = 1\ntiles = 2\n":       `:2: tiles: .*already`,
		"\nreceive_buffer = 64MiB\n":   `:2: receive_buffer: .* need quotes`,
		"receive_buffer = '64 lots'\n": `:1: receive_buffer: .*64 lots`,
		"interface = “eth0”\n":         `:1: interface: .*straight quotes`,
		"# caf\xe9\n\n":                `:1: .*save the file as UTF-8`,
		"```toml\n":                    `:1: .*code fence`,
		"tiles =\u00a02\n":             `:1: tiles: .*no-break space`,
		"spin = 200\n":                 `:1: spin: .* with a unit`,
		"user = 'root'\n":              `:1: user: .* is root`,
		"ring_size = 1000\ntiles = 2\nspin = '1s'\n" + oneFlow:                 `:1: ring_size: .* power of two`,
		"tiles = 2\ncpus = '1-3'\n" + oneFlow:                                  `:2: cpus: .* 3 for 2 tiles`,
		"tiles = 2\nbackend = 'mlx5'\n" + oneFlow:                              `:2: backend: .* needs an interface`,
		"pprof = true\n" + oneFlow:                                             `:1: pprof: .* metrics`,
		"tiles = 2\n":                                                          `: no flow to take`,
		oneFlow + "[[flow]]\nname = 'a'\n":                                     `:3: flow: this flow has no rule`,
		"[[flow]]\nrule = 'ersapn'\n":                                          `:2: flow.rule: .*did you mean "erspan"`,
		"[[flow]]\nrule = 'udp:70000'\n":                                       `:2: flow.rule: .* 65535, a range such as 5000-5010, or \*$`,
		oneFlow + "[[flow]]\nrule = 'udp:*'\n":                                 `:4: flow.rule: udp:\* overlaps udp:9000 on line 2`,
		"flow = [\n{name='a', rule='gre'},\n{name='a', rule='udp:1'}]\n":       `:3: flow.name: .* line 2 is also named "a"`,
		oneFlow + "outputs = [\n'json',\n'jsno',\n]\n":                         `:5: flow.outputs: .*"?json"?`,
		oneFlow + "outputs = [\n'json',\n'udp:127.0.0.1:9000',\n'count']\n":    `:5: flow.outputs: .*udp:127.0.0.1:9000`,
		"interface = ['a', 'b']\n":                                             `:1: interface: .* use the key interfaces$`,
		"[[flow]]\nrules = [\n'udp:1-9',\n'udp:5']\n":                          `:4: flow.rules: udp:5 overlaps udp:1-9 on line 3; .* overlap = "specific"`,
		"[[flow]]\nrules = [\n'udp:1',\n'vxlna']\n":                            `:4: flow.rules: .*did you mean "vxlan"`,
		"overlap = 'specific'\n" + oneFlow + oneFlow:                           `:5: flow.rule: udp:9000 overlaps udp:9000 on line 3, which takes the very same`,
		"overlap = 'first'\n":                                                  `:1: overlap: "first" is not one of refuse, specific`,
		oneFlow + "rules = ['udp:1']\n":                                        `:3: flow.rules: .* either rule or rules`,
		"[[flow]]\nrules = []\n":                                               `:1: flow: this flow has no rule`,
		"[[flow]]\nrule = ['udp:1']\n":                                         `:2: flow.rule: .* use the key rules$`,
		"[[flow]]\nrule = 'udp:1,tile=1'\n":                                    `:2: flow.rule: .* set tiles to 2 or more$`,
		"[[flow]]\nrules = [" + strings.Repeat("'gre',", maxFlowRules+1) + "]": `:2: flow.rules: .* the limit is 16384`,
		"control = '@a'\n":                                                     `:1: control: .* abstract`,
		"max_sources = -1\n" + oneFlow:                                         `:1: max_sources: .* from 0`,
		"interfaces = 'a, b'\n":                                                `:1: interfaces: .* write a list`,
		"[[flow]]\nrule = 'udp:1,if=a'\n":                                      `:2: flow.rule: .* add interfaces = \["a"\]`,
		"interfaces = ['a']\n[[flow]]\nrule = 'udp:1,if=b'\n":                  `:3: flow.rule: .* use one of \["a"\], or add "b" to interfaces`,
		"a = " + strings.Repeat("{b=", 9000) + "1" + strings.Repeat("}", 9000): `:1: a: unknown key`,
		"a = 1\nb = 2\n":                                                       `:1: a: .*\nm.toml:2: b: `,
		"a = " + strings.Repeat("[", 1<<20):                                    `:1: a: `,
		strings.Repeat("#", maxFileSize+1):                                     ` is over 4 MiB`,
	} {
		if _, err := load(t, text, Flags{}); err == nil || !regexp.MustCompile(`^m\.toml`+want).MatchString(err.Error()) {
			t.Errorf("%.200q:\ngot  %.300v\nwant %s", text, err, want)
		}
	}
}

func TestFlagsOverrideTheFile(t *testing.T) {
	count, _ := output.Parse("count")
	flags := Flags{
		Values: daemon.Config{Engine: engine.Config{Backend: engine.MLX5, RingSize: 64}}, Outputs: []output.Spec{count},
		Given: func(flag string) bool { return flag == "backend" || flag == "always-spin" },
	}
	cfg := mustLoad(t, everyKey, flags)
	if got := NeedRestart(mustLoad(t, everyKey, Flags{}), cfg); !slices.Equal(got, []string{"backend", "always_spin"}) {
		t.Errorf("the flags changed %v", got)
	}
	if got := fmt.Sprint(cfg.Flows); got != "[{föö udp:9000 [] [count]} {gre gre [] [count]}]" {
		t.Errorf("with --output: %s", got)
	}
	flags.Outputs, flags.Values.Flows = nil, []daemon.Flow{{Name: "n", Rule: flow.MustParse("udp:1")}}
	if got := fmt.Sprint(mustLoad(t, everyKey, flags).Flows); got != "[{n udp:1 [] []}]" {
		t.Errorf("with --flow: %s", got)
	}
	if _, err := load(t, "tiles = 2\n"+oneFlow, flags); fmt.Sprint(err) != "the mlx5 backend needs an interface" {
		t.Errorf("a flag's fault gives %v", err)
	}
}

// Such a file skips the library's validation, so each form must be refused here.
func TestVeryManyKeysAreRefused(t *testing.T) {
	var many []string
	for i := range 2 * maxDistinctKeys {
		many = append(many, fmt.Sprintf("k%d = 1", i))
	}
	lines, inline := strings.Join(many, "\n")+"\n", "{"+strings.Join(many, ",")+"}"
	texts := []string{lines + oneFlow, oneFlow + lines, oneFlow + "[xdp]\n" + lines, oneFlow + "outputs = [" + inline + "]"}
	for _, k := range append(keys, key{name: "version"}, key{name: "xdp"}) {
		texts = append(texts, k.name+" = "+inline+"\n"+oneFlow, k.name+" = ["+inline+"]\n"+oneFlow)
	}
	for _, text := range texts {
		if errs := decode("f", []byte(text)).errs; len(errs) == 0 || len(errs) > maxErrors+1 {
			t.Errorf("%.40q gives %d errors", text, len(errs))
		}
	}
}

func TestTooManyRangesOnAPortAreRefused(t *testing.T) {
	text := "overlap = 'specific'\n[[flow]]\nrules = [\n"
	for i := range 2 * classify.MaxRanges {
		text += fmt.Sprintf("'udp:%d-%d',\n", 1+i, 1000+i)
	}
	want := fmt.Sprintf("m.toml:%d: flow.rules: ", 4+classify.MaxRanges)
	if _, err := load(t, text+"]", Flags{}); err == nil || !strings.HasPrefix(err.Error(), want) {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestInterfaces(t *testing.T) {
	both := mustLoad(t, "interface = 'a'\ninterfaces = 'b'\n"+oneFlow, Flags{})
	list := "interfaces = ['a', 'b']\n"
	if keys := NeedRestart(both, mustLoad(t, list+"[[flow]]\nrule = 'udp:1,if=a'\n[[flow]]\nrule = 'udp:1,if=b'\n", Flags{})); keys != nil {
		t.Errorf("the same ports need a restart for %v", keys)
	}
	flags := Flags{Values: daemon.Config{Engine: engine.Config{Interface: "c"}}, Given: func(flag string) bool { return flag == "interface" }}
	if got := mustLoad(t, list+oneFlow, flags).Interfaces(); !slices.Equal(got, []string{"c"}) {
		t.Errorf("with --interface c, the ports are %v", got)
	}
}

// BenchmarkLoad should give about the same time for each flow, however many there are.
func BenchmarkLoad(b *testing.B) {
	for _, flows := range []int{1024, classify.MaxFlows} {
		b.Run(fmt.Sprint(flows), func(b *testing.B) {
			var text []byte
			for i := range flows {
				text = fmt.Appendf(text, "[[flow]]\nname = 'f%d'\nrule = 'udp:%[1]d'\noutputs = ['json:%[1]d.json', 'udp:198.18.1.1:%[1]d']\n", 1+i)
			}
			path := filepath.Join(b.TempDir(), "m.toml")
			testutil.Check(b, os.WriteFile(path, text, 0o600))
			for b.Loop() {
				testutil.Must(Load(path, Flags{}))
			}
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*flows), "us/flow")
		})
	}
}

func samples(t testing.TB) []string {
	paths, _ := filepath.Glob(filepath.Join(testutil.Root(), "configs", "*.toml"))
	if len(paths) < 5 {
		t.Fatalf("found only %v", paths)
	}
	return paths
}

func TestSamplesLoad(t *testing.T) {
	for _, path := range samples(t) {
		text, _ := os.ReadFile(path)
		uncommented := regexp.MustCompile(`(?m)^#(\w)`).ReplaceAllString(strings.ReplaceAll(string(text), `"millrace"`, `"1:1"`), "$1")
		for _, text := range []string{string(text), uncommented} {
			if cfg, err := load(t, text, Flags{}); err != nil || len(cfg.Flows) != strings.Count(text, "\n[[flow]]") || cfg.Metrics != "127.0.0.1:9464" {
				t.Errorf("%s: %+v, %v", path, cfg, err)
			}
		}
	}
}

// FuzzDecode stops short of the check for loops, which may look up a host's name.
func FuzzDecode(f *testing.F) {
	f.Add([]byte(everyKey))
	f.Add([]byte("\xff\xfea\x00=\x001\x00"))
	f.Add([]byte("flow = [{rule = 'gre', outputs = [[true]]}]\n[[a.b]]\nc.d = {e = 1979-05-27}\n"))
	located := regexp.MustCompile(`^f(:\d+: |: more errors)`)
	f.Fuzz(func(t *testing.T, data []byte) {
		file := decode("f", data)
		if len(file.errs) == 0 {
			if s := file.merge(Flags{}); (len(file.errs) == 0) != (validate(s) == nil) {
				t.Fatalf("%+v has the errors %v", s, file.errs)
			}
		}
		for _, err := range file.errs {
			if !located.MatchString(err.Error()) {
				t.Errorf("no line in %q", err)
			}
		}
	})
}
