# Here:         guildry up examples/gridworld/guild.yaml
# In a cluster: guildry render examples/gridworld/guild.yaml --code examples/gridworld | kubectl apply -f -
apiVersion: guildry.dev/v1alpha1
kind: Guild
metadata:
  name: gridworld
spec:
  agents:
    - name: grid
      environment:
        class_name: gridworld.Grid
        stop_on_agents_term: true
    - name: learner
      modules:
        step_frequency: 0.1
        perceptors:
          - {module_id: eyes, class_name: gridworld.Eyes, process: body}
        actuators:
          - {module_id: legs, class_name: gridworld.Legs, process: body}
        ll_reasoners:
          - {module_id: walker, class_name: gridworld.Walker}
        knowledge:
          - {module_id: facts, class_name: gridworld.Facts, process: mind}
        hl_reasoners:
          - {module_id: coach, class_name: gridworld.Coach, init_kwargs: {episodes: 9}, process: mind}
        goal_graphs:
          - {module_id: goals, class_name: guildry.modules.GoalGraphBase, process: mind}
        memory:
          - {module_id: diary, class_name: gridworld.Diary, initial_state: {seen: []}, process: mind}
        learners:
          - {module_id: student, class_name: gridworld.Student}
