// A minimal agent: tabular Q-learning, with action masks.
package main

import "rlwire"

type agent struct {
	rlwire.AgentContext
	alpha, epsilon float64
	table          map[[2]int]float64 // By observation and action.
	last           [2]int
}

func (a *agent) Start(observation rlwire.Value, allowed []int) rlwire.Value {
	a.last = a.findBest(observation.Index(), allowed)
	if a.Random.Float64() < a.epsilon {
		a.last[1] = allowed[a.Random.Intn(len(allowed))]
	}
	return rlwire.Index(a.last[1])
}

func (a *agent) Step(reward float64, observation rlwire.Value, allowed []int) rlwire.Value {
	a.End(reward + a.Task.Discount*a.table[a.findBest(observation.Index(), allowed)])
	return a.Start(observation, allowed)
}

func (a *agent) End(target float64) { a.table[a.last] += a.alpha * (target - a.table[a.last]) }

// findBest visits the actions in a random order, which breaks ties.
func (a *agent) findBest(observation int, allowed []int) (best [2]int) {
	for i, index := range a.Random.Perm(len(allowed)) {
		if key := [2]int{observation, allowed[index]}; i == 0 || a.table[key] > a.table[best] {
			best = key
		}
	}
	return best
}

func main() {
	rlwire.ServeAgent(func(c rlwire.AgentContext) *agent {
		alpha := c.Options.GetNumber("alpha", 0.5, 0, 1)
		epsilon := c.Options.GetNumber("epsilon", 0.02, 0, 1)
		return &agent{AgentContext: c, alpha: alpha, epsilon: epsilon, table: map[[2]int]float64{}}
	}, rlwire.Settings{Name: "go-q-learning", Observations: "discrete", Actions: "discrete"})
}
