package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

type figures map[string]float64

type latencies struct {
	mutex   sync.Mutex
	samples []time.Duration
}

func (l *latencies) add(latency time.Duration) {
	l.mutex.Lock()
	l.samples = append(l.samples, latency)
	l.mutex.Unlock()
}

func (l *latencies) report(prefix string, into figures) {
	if len(l.samples) == 0 {
		return
	}
	slices.Sort(l.samples)
	for name, quantile := range (figures{"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999, "max": 1}) {
		into[prefix+"_"+name+"_us"] = l.samples[int(quantile*float64(len(l.samples)-1))].Seconds() * 1e6
	}
}

// A meter has the clocks at the start of a measurement.
type meter struct {
	at                     time.Time
	serverCPU, loadCPU     float64
	serverBytesFromDevices float64
}

func startMeter() meter {
	return meter{time.Now(), cpuSeconds(server.process.Pid), cpuSeconds(os.Getpid()), procField("io", "read_bytes:")}
}

// figures describes records that took elapsed, with the latencies that w saw meanwhile.
func (start meter) figures(records, recordBytes int, elapsed time.Duration, w *writer) figures {
	end := startMeter()
	count, seconds, window := float64(records), elapsed.Seconds(), end.at.Sub(start.at).Seconds()
	megabytes, cpu := count*float64(recordBytes)/1e6, end.serverCPU-start.serverCPU
	result := figures{
		"seconds":                         seconds,
		"records":                         count,
		"records_per_second":              count / seconds,
		"megabytes_per_second":            megabytes / seconds,
		"load_cpu_percent":                (end.loadCPU - start.loadCPU) / window * 100,
		"cpu_percent":                     cpu / window * 100,
		"cpu_seconds_per_gigabyte":        cpu / megabytes * 1e3,
		"cpu_seconds_per_million_records": cpu / count * 1e6,
		"peak_rss_megabytes":              procField("status", "VmHWM:") * 1024 / 1e6,
		"device_bytes_per_byte_returned":  (end.serverBytesFromDevices - start.serverBytesFromDevices) / 1e6 / megabytes,
	}
	w.acknowledged.report("ack", result)
	w.delivered.report("delivery", result)
	return result
}

// cpuSeconds reads the clock that clock_getcpuclockid(3) gives, which covers all threads.
func cpuSeconds(process int) float64 {
	var now unix.Timespec
	check(unix.ClockGettime(int32(^process<<3|2), &now))
	return float64(now.Nano()) / 1e9
}

func procField(file, name string) float64 {
	words := strings.Fields(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/%s", server.process.Pid, file)))))
	return must(strconv.ParseFloat(words[slices.Index(words, name)+1], 64))
}
