// The Go version of features.ts.
package main

import (
	"os"
	"strconv"

	"rlwire"
)

type counter struct{ count int }

func (c *counter) Message(text string) string { return text + " " + strconv.Itoa(c.count) }
func (c *counter) GetSnapshot() []byte        { return []byte(strconv.Itoa(c.count)) }
func (c *counter) SetSnapshot(snapshot []byte) (err error) {
	c.count, err = strconv.Atoi(string(snapshot))
	return err
}

type echoAgent struct {
	counter
	rlwire.AgentContext
	logReward func(float64)
	isFrozen  bool
}

func newAgent(context rlwire.AgentContext) *echoAgent {
	if kind := context.Task.Actions.Kind; kind != rlwire.KindDiscrete && kind != rlwire.KindDict {
		rlwire.Reject("no.")
	}
	return &echoAgent{AgentContext: context, logReward: context.CreateMetric("seen")}
}

func (a *echoAgent) Start(observation rlwire.Value, allowed []int) rlwire.Value {
	if len(allowed) == 0 {
		return observation
	}
	return rlwire.Index(allowed[a.Random.Intn(len(allowed))])
}

func (a *echoAgent) Step(reward float64, observation rlwire.Value, allowed []int) rlwire.Value {
	if !a.isFrozen {
		a.count++
	}
	a.logReward(reward)
	return a.Start(observation, allowed)
}

func (a *echoAgent) End(float64)                 {}
func (a *echoAgent) SetLearning(learning bool)   { a.isFrozen = !learning }
func (a *echoAgent) GetState() []byte            { return a.GetSnapshot() }
func (a *echoAgent) SetState(state []byte) error { return a.SetSnapshot(state) }
func (a *echoAgent) GetValues(rlwire.Value) []float64 {
	return []float64{float64(a.count + a.Random.Intn(1))}
}

type echoEnvironment struct {
	counter
	rlwire.Context
	space rlwire.Space
	first rlwire.Timestep
}

func newEnvironment(context rlwire.Context) *echoEnvironment {
	e := &echoEnvironment{Context: context, space: rlwire.Discrete(4)}
	e.first = rlwire.Timestep{Observation: rlwire.Index(0), Allowed: []int{1, 3}}
	if context.Options.GetBoolean("echo", false) {
		floats := rlwire.Box([]float64{-1}, []float64{1}, 2).WithName("a")
		integers := rlwire.Box([]float64{-9}, []float64{9}).WithName("e")
		floats.DataType, integers.DataType = rlwire.Float32, rlwire.Int64
		e.space = rlwire.Dict(
			floats,
			rlwire.Tuple(rlwire.Text(5, "xyé"), rlwire.Discrete(3)).WithName("b"),
			rlwire.MultiDiscrete(2, 5).WithName("c"),
			rlwire.MultiBinary(2).WithName("d"),
			integers,
		)
		zeros := rlwire.Value{Numbers: make([]float64, 8), Texts: []string{""}}
		e.first = rlwire.Timestep{Observation: zeros}
	}
	return e
}

func (e *echoEnvironment) Task() rlwire.Task {
	return rlwire.Task{Observations: e.space, Actions: e.space, Discount: 0.5}
}

func (e *echoEnvironment) Reset() rlwire.Timestep { return e.first }

func (e *echoEnvironment) Step(action rlwire.Value) rlwire.Timestep {
	if e.first.Allowed != nil && action.Index() == 0 {
		panic("action 0 is masked")
	}
	e.count++
	return rlwire.Timestep{
		Observation: action, Reward: e.Random.Float64(), Truncated: e.count%3 == 0,
		Allowed: e.first.Allowed, Info: map[string]float64{"count": float64(e.count)},
	}
}

func (e *echoEnvironment) Render() (int, int, []byte) { return 1, 1, []byte{1, 2, 3} }

func main() {
	if os.Getenv("ROLE") == "agent" {
		rlwire.ServeAgent(newAgent, rlwire.Settings{Name: "echo"})
	}
	rlwire.ServeEnvironment(newEnvironment, rlwire.Settings{Name: "echo"})
}
