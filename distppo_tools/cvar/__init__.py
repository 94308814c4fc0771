"""Training under a CVaR limit, for either distributional script.

CVaR(G) is the highest v - E[(v - G)+] / alpha over thresholds v (Rockafellar and Uryasev 2000). So
the best policy under any limit maximises E[G - k (v - G)+] for some threshold v and some aversion
k: a pair of risk parameters. One network learns the policies of many pairs, and the run picks.

    settings.py     the constants
    collector.py    each episode draws a pair
    inputs.py       what the network sees of it
    advantages.py   what an action did to the tail under that pair
    agent.py        follows those advantages, and keeps exploring
    constraint.py   draws the pairs, and steers half of them to the limit
    selection.py    after training, measures many pairs on real episodes
    mixing.py       picks the best mix of two pairs that meets the limit
    verdict.py      judges that mix on fresh episodes
    advice.py       says what the limit cost, and why it was missed
    budget.py       says before training whether there will be enough episodes
    callback.py     calls the budget's check and the selection
"""
